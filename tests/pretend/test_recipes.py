"""Every kind of recipe on the pretend device, which fails an update that waits for it more than once."""

import json
import math

import pytest
from support import captioners, gradients, pages, pretend, pretrained, runs, wan

from cineloom.engine.checkpoint.stored import checkpoint_folder
from cineloom.modules.embedders.transformers import TAKES_BIAS
from cineloom.tools.cli import main

BRIEF = ["device=cuda", "train.steps=2", "checkpoint.keep=0", "log={every: 1, report: false}"]
BRIEF += ["eval={every: 2, max_samples: 2}", "data.num_workers=0", "data.batch_sizes=2", "train.grad_accum=1"]
UNWATCHED = ["preview.every=0", "eval.every=0", "checkpoint.best=null"]
RECIPES = []


def recipe(precision, stored=False):
    """The function gives the arguments of `train`, and the command that uses the run.

    One recipe for each kind of state is `stored`: it also resumes, and is used through its export.
    """
    return lambda function: RECIPES.append(pytest.param(function, precision, stored, id=function.__name__))


def diffusion(name, clips, *overrides, frames="[1, 4]", sample=()):
    data = [f"data.path={clips}", f"data.val_path={clips}", "data.resolution=[8, 8]"]
    data += [f"data.frame_lens={frames}", f"data.sample_fps={[8] * len(frames.split())}"]
    previews = ["preview={every: 2, count: 1}", "diffusion.sample_steps=1"]
    return ["--cfg", name, *data, *previews, *overrides], ["sample", "--prompt", "a clip", *sample]


def published(folder):
    sources = [f"{key}.pretrained={folder}" for key in ("model", "auto_encoder", "embedder")]
    return [*sources, f"embedder.dim={pretrained.TEXT_DIM}"]


FITTED = ["auto_encoder={patch_size: 2, widths: [8, 8], fit_steps: 2}"]
PIXELS = ["auto_encoder=null", "data.cache=null"]


@recipe("fp16", stored=True)
def t2v(folder, clips):
    return diffusion("t2v", clips, *FITTED, "model.depth=1", "eval.metrics=[psnr, motion]")


@recipe("fp16")
def vgen_unet(folder, clips):
    text = "{context_length: 8, vocab_size: 49408, width: 4, heads: 1, layers: 2}"
    embedder = f"embedder={{pretrained: null, arch: {{embed_dim: 4, vision_cfg: {{}}, text_cfg: {text}}}}}"
    model = "model={dim: 32, dim_mult: [1], num_res_blocks: 1, attn_scales: [], head_dim: 16, context_dim: 4}"
    return diffusion("t2v_1.4b", clips, *PIXELS, embedder, model, "pretrain=null", frames="[2]")


@recipe("bf16")
def own_text_encoder(folder, clips):
    tokenizer = f"embedder={{pretrained: {captioners.write_gpt2(folder)}, max_length: 8}}"
    model = "model={dim: 24, depth: 1, num_heads: 2, patch_size: [2, 4, 4], context_dim: 24, text_depth: 1}"
    return diffusion("t2v_dit_1b", clips, tokenizer, model, frames="[2]")


@recipe("fp32")
def flow(folder, clips):
    options = ["train.activation_checkpointing=selective", "lora.rank=2"]
    start = gradients.shaken_start(folder, clips)
    return diffusion(runs.TINY, clips, *start, *options, "diffusion={type: FlowMatching, sample_steps: 2}")


@recipe("bf16")
def compose(folder, clips):
    depth, clip = pretrained.write_depth_model(folder / "depth"), pretrained.write_clip(folder / "clip")
    dino = pretrained.write_dino(folder / "dino")
    learned = f"{{type: depth, pretrained: {depth}}}, {{type: style, pretrained: {clip}}}"
    conditions = [f"conditions=[first_frame, masked_video, edges, motion, {learned}]", "task.p_drop_all=0"]
    metrics = [f"{{type: {name}, pretrained: {dino}}}" for name in ("frechet", "temporal_consistency")]
    metrics += [f"{{type: clip_similarity, pretrained: {clip}}}"]
    options = [*conditions, "task.p_keep_all=0.9", f"eval.metrics=[{', '.join(metrics)}]", "model.depth=1"]
    names = ("first_frame", "masked_video", "edges", "motion", "depth", "style")
    given = [f"--condition={name}={clips / 'clip00.mp4'}" for name in names]
    return diffusion("compose", clips, *PIXELS, *options, frames="[4]", sample=given)


@recipe("fp16")
def t2i(folder, clips):
    return diffusion("t2i", clips, *published(pretrained.write_stable_diffusion(folder)), frames="[1]")


@recipe("bf16")
def modelscope(folder, clips):
    level = {"block_out_channels": [32], "down_block_types": ["DownBlock3D"], "up_block_types": ["UpBlock3D"]}
    sources = published(pretrained.write_modelscope(folder, **level))
    return diffusion("t2v_modelscope", clips, *sources, "lora.rank=2", frames="[2]")


@recipe("bf16", stored=True)
def wan_lora(folder, clips):
    sources = published(wan.write_wan(folder, num_layers=1))
    return diffusion("wan_lora", clips, *sources, "lora.rank=2", "data.resolution=[16, 16]", frames="[1, 5]")


@recipe("bf16", stored=True)
def several_networks(folder, clips):
    plugin = pages.write_examples(folder, "tasks.md") / "distilled.py"
    task = [f"imports=[{plugin}]", "task={type: Distilled, guide_scale: 1}"]
    return diffusion(runs.TINY, clips, *gradients.shaken_start(folder, clips), *task)


def captioning(name, folder, *overrides, predict=()):
    pictures = captioners.write_pictures(folder / "pictures")
    data = [f"data.path={pictures}", f"data.val_path={pictures}", "data.resolution=[24, 24]"]
    use = ["predict", pictures / "red0.png", *predict]
    return ["--cfg", name, *data, "task.max_tokens=4", *overrides], use


SMALL_PREFIX = "model={dim: 32, hidden_dim: 32, depth: 1, num_heads: 2, max_length: 32, dropout: 0.1}"


@recipe("bf16", stored=True)
def caption(folder, clips):
    return captioning("caption", folder, SMALL_PREFIX)


@recipe("fp16")
def caption_prefix(folder, clips):
    vit = f"embedder.pretrained={captioners.write_vit(folder / 'vit')}"
    return captioning("caption_prefix", folder, SMALL_PREFIX, vit, "init_from=null")


@recipe("bf16")
def caption_blip(folder, clips):
    model, mask = captioners.write_blip(folder / "blip"), ["--mask", folder / "pictures/green0.png"]
    return captioning("caption_blip", folder, f"model.pretrained={model}", predict=mask)


@recipe("fp16")
def caption_git(folder, clips):
    return captioning("caption_git", folder, f"model.pretrained={captioners.write_git(folder / 'git')}")


@recipe("bf16")
def caption_vit_gpt2(folder, clips):
    vit, gpt2 = captioners.write_vit(folder / "vit"), captioners.write_gpt2(folder / "gpt2")
    return captioning("caption_vit_gpt2", folder, f"embedder.pretrained={vit}", f"model.pretrained={gpt2}")


@recipe("fp16", stored=True)
def inflection(folder, clips):
    (words := folder / "words").write_text("taka\ttakala\tN;PL\nsymy\tsymyn\tV;PRS\nhu\thutu\tV;PST\n")
    model = "model={dim: 32, hidden_dim: 32, encoder_layers: 1, decoder_layers: 1}"
    data = [f"data.path={words}", f"data.val_path={words}"]
    return ["--cfg", "inflection", *data, model, "task.max_length=6"], ["predict", words]


@recipe("bf16")
def char_lm(folder, clips):
    (text := folder / "text.txt").write_text("Grüße aus Köln. " * 200)
    (starts := folder / "starts.txt").write_text("Grüße\n")
    model = "model={dim: 32, depth: 1, num_heads: 2, max_length: 16}"
    return ["--cfg", "char_lm", f"data.path={text}", "data.dataset.length=16", model], ["predict", starts]


def commands(*each):
    return [main([str(argument) for argument in arguments]) for arguments in each]


@pytest.mark.parametrize(("arguments", "precision", "stored"), RECIPES)
def test_a_recipe_trains_evaluates_and_is_used(arguments, precision, stored, clips, tmp_path):
    (given := tmp_path / "given").mkdir()
    options, (use, *how) = arguments(given, clips)
    whole, resumed, export, out = (tmp_path / part for part in ("whole", "resumed", "export", "out"))
    train = ["train", *BRIEF, *options, f"train.precision={precision}"]
    steps = [[*train, f"run_dir={whole}", f"checkpoint.every={1 if stored else 2}"]]
    if stored:
        steps += [[*train, f"run_dir={resumed}", f"resume={checkpoint_folder(whole, 1)}", *UNWATCHED]]
        steps += [["export", whole, "--out", export]]
    steps += [[use, export if stored else whole, *how, *["--out", out] * (use == "sample"), "device=cuda"]]
    # Older versions of transformers wait for the device within these two models.
    is_exempt = arguments.__name__ in ("caption_blip", "caption_git") and not TAKES_BIAS
    result = pretend.call(commands, *steps, cwd=tmp_path, waits_per_update=None if is_exempt else 1)

    assert result.value == [0] * len(steps), result.err
    assert len(result.updates) >= 2 + stored and all(update.waits for update in result.updates)
    assert math.isfinite(runs.metrics(whole)[-1]["val_loss"])
    if stored:
        runs.assert_same_state(resumed, whole)
    if use == "sample":
        assert (whole / "samples/step_00000002/sheet.png").is_file() and any(out.glob("0000.*"))
    else:
        assert "output" in json.loads(result.out.splitlines()[-1])
