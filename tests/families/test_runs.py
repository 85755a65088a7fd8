"""Each family under FSDP, with the cache and with the memory savings."""

import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import jobs, pretend, runs
from support.families import EITHER, arguments, call_stock, open_stock

import cineloom
from cineloom.modules.autoencoders.video import VideoAutoEncoder
from cineloom.tools.cli import main
from cineloom.utils.errors import UserError
from cineloom.utils.media.read import probe
from cineloom.utils.media.types import MediaFile

#: One for each way in which a model is called.
KINDS = ["wan21_picture", "wan22", "wan22_5b", "ltx", "hunyuan", "hunyuan15_picture"]
STEADY = {"optimizer.eps": 1e-3, "optimizer.lr": 0.003}


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    path = tmp_path_factory.mktemp("picture") / "first.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)).save(path)
    return path


def always_a_picture(variant):
    return {"task.p_first_frame": 1} if variant in EITHER else {}


def short_texts(variant):
    return {} if variant == "wan21_picture" else {"embedder.max_length": 24}


@pytest.mark.parametrize("variant", KINDS)
def test_full_fine_tuning_on_two_shards_with_the_cache_equals_one_rank_without(
    variant, published, clips, tmp_path
):
    common = STEADY | short_texts(variant) | {"lora": "null"}
    alone = common | {"train.grad_accum": 2, "data.cache": "null"}
    jobs.run("train", *arguments(tmp_path / "one", clips, published(variant), **alone))
    sharded = common | {"parallel.strategy": "fsdp", "preview": "{every: 2, steps: 2, guide_scale: 1}"}
    sharded |= {"data.val_path": clips, "eval": "{every: 2, max_samples: 2}"}
    jobs.run("train", *arguments(tmp_path / "two", clips, published(variant), **sharded), ranks=2)
    runs.assert_same_state(tmp_path / "one", tmp_path / "two", tolerance=1e-4)
    assert math.isfinite(runs.metrics(tmp_path / "two")[-1]["val_loss"])


def commands(*each):
    return [main([str(argument) for argument in command]) for command in each]


@pytest.mark.parametrize("variant", KINDS)
def test_it_trains_and_samples_on_a_card_with_every_saving(variant, published, clips, picture, tmp_path):
    savings = "{frozen_dtype: int8, offload_blocks: 1, offload_activations: true, offload_encoders: true, "
    savings += "feed_forward_chunks: 2, precision: bf16}"
    more = short_texts(variant) | {"device": "cuda", "train": savings, "lora.rank": 2}
    train = ["train", *arguments(tmp_path / "run", clips, published(variant), **more)]
    sample = [
        "sample",
        tmp_path / "run",
        "--prompt",
        "a",
        "--steps",
        2,
        "--guidance",
        1,
        "--out",
        tmp_path / "out",
    ]
    sample += ["--first-frame", picture] * ("picture" in variant or variant in EITHER)
    result = pretend.call(commands, train, [*sample, "device=cuda"])
    assert result.value == [0, 0], result.err
    assert len(result.updates) == 2 and (tmp_path / "out/0000.mp4").is_file()


@pytest.mark.parametrize("variant", ["wan22_5b", "ltx", "hunyuan", "hunyuan15"])
def test_tiles_give_latents_and_pixels_of_the_same_shapes(variant, adapted):
    auto_encoder = cineloom.load(adapted(variant)).task.auto_encoder
    pixels = torch.rand(1, 3, 5, 96, 112)
    with torch.no_grad():
        whole = auto_encoder.encode(pixels)
        auto_encoder.tile_size = 64
        tiled = auto_encoder.encode(pixels)
        assert tiled.shape == whole.shape and not torch.equal(tiled, whole)
        assert auto_encoder.decode(auto_encoder.sample_latents(tiled)).shape == pixels.shape


@pytest.mark.parametrize("variant", ["wan21_picture", "ltx"])
def test_a_filled_cache_has_the_first_frames_and_changes_no_bit(
    variant, published, clips, tmp_path, monkeypatch
):
    more = always_a_picture(variant)
    jobs.run("train", *arguments(tmp_path / "cold", clips, published(variant), **more))
    command = arguments(tmp_path / "warm", clips, published(variant), **more)
    assert main(["cache", *command]) == 0
    monkeypatch.setattr(VideoAutoEncoder, "load_deferred", lambda self: pytest.fail("it loads"))
    assert main(["train", *command]) == 0
    runs.assert_same_state(tmp_path / "cold", tmp_path / "warm")


@pytest.mark.parametrize("variant", ["wan21_picture", "hunyuan15_picture"])
def test_a_native_export_needs_none_of_its_pipeline(variant, published, clips, picture, tmp_path):
    source = shutil.copytree(published(variant), tmp_path / "source")
    jobs.run("train", *arguments(tmp_path / "run", clips, source, **short_texts(variant)))
    expected = cineloom.load(tmp_path / "run").generate("a", first_frame=picture, steps=1)
    jobs.run("export", tmp_path / "run", "--out", tmp_path / "out")
    shutil.rmtree(source)
    exported = cineloom.load(tmp_path / "out")
    assert (exported.generate("a", first_frame=picture, steps=1) == expected).all()
    with pytest.raises(UserError, match="give --first-frame"):
        exported.generate("a")


@pytest.mark.parametrize("variant", ["wan21_picture", "wan22_5b", "hunyuan15_picture"])
def test_photos_and_short_clips_are_trained_on_too(variant, published, picture, tmp_path, monkeypatch):
    data = runs.write_clips(tmp_path / "data", 1, frames=18)
    runs.write_clips(data, 1, frames=10, prefix="short")
    shutil.copy(picture, data)
    (data / "first.txt").write_text("a sign")
    seen, loss = set(), cineloom.DiffusionTask.prepare

    def watched(self, model, batch):
        latents, context = loss(self, model, batch)
        seen.add((latents.shape[2], context.opening is not None))
        return latents, context

    monkeypatch.setattr(cineloom.DiffusionTask, "prepare", watched)
    more = short_texts(variant) | {"data.frame_lens": [17], "train.steps": 9} | always_a_picture(variant)
    assert main(["train", *arguments(tmp_path / "run", data, published(variant), **more)]) == 0
    assert seen == {(5, True), (3, True), (1, False)}


def test_previews_start_from_the_given_picture(published, clips, picture, tmp_path):
    more = {"preview": f"{{every: 2, prompts: [a], first_frame: {picture}}}", "embedder.max_length": 8}
    jobs.run("train", *arguments(tmp_path, clips, published("ltx"), **more))
    prompted, real = sorted((tmp_path / "samples/step_00000002").glob("*.mp4"))
    sizes = [probe(MediaFile(str(file))) for file in (prompted, real)]
    assert sizes[1].width == 4 * sizes[0].width  # real, reconstructed, from its caption, from its first frame
    more["preview"] = "{every: 2, prompts: [a], first_frame: nowhere.png}"
    refused = jobs.run("train", *arguments(tmp_path / "other", clips, published("ltx"), **more), expect=2)
    assert "preview.first_frame" in refused.err and "nowhere.png" in refused.err


def test_options_that_a_model_would_ignore_are_refused(adapted, picture):
    with pytest.raises(UserError, match="negative_prompt: this model takes its guidance as an input"):
        cineloom.load(adapted("hunyuan")).generate("a", negative_prompt="blue")
    with pytest.raises(UserError, match="first_frame: the model has no such condition"):
        cineloom.load(adapted("wan21")).generate("a", first_frame=picture)


@pytest.mark.parametrize(
    ("variant", "key"),
    [("hunyuan", "guidance_rescale"), ("wan21", "p_first_frame"), ("wan22_picture", "p_first_frame")],
)
def test_so_are_such_keys(variant, key, published, clips, tmp_path):
    command = arguments(tmp_path, clips, published(variant), **{f"task.{key}": 0.7})
    assert f"task.{key}: this model" in jobs.run("train", *command, expect=2).err


def test_a_bf16_run_goes_on_in_fp32_and_its_export_runs_as_it_loads(published, clips, tmp_path):
    for steps, precision in enumerate(("bf16", "fp32"), 1):
        more = {"train.steps": steps, "train.precision": precision, "embedder.max_length": 8}
        jobs.run("train", *arguments(tmp_path / "run", clips, published("ltx"), **more))
    assert runs.latest(tmp_path / "run").config["embedder"]["dtype"] == "bf16"
    jobs.run("export", tmp_path / "run", "--format", "diffusers", "--out", tmp_path / "out")
    clip = call_stock(open_stock("ltx", tmp_path / "out"), "a", torch.zeros(1, 4, 2, 2, 2))
    assert np.isfinite(clip).all()


def test_a_black_mask_leaves_a_sample_without_loss(published, tmp_path):
    data, masks = runs.write_clips(tmp_path / "data", 1), tmp_path / "masks"
    masks.mkdir()
    losses = []
    for level in (0, 255):
        Image.new("L", (16, 16), level).save(masks / "clip00.png")
        source = f"{{path: {data}, masks: {masks}}}"
        jobs.run("train", *arguments(tmp_path / str(level), source, published("ltx"), **short_texts("ltx")))
        losses += runs.losses(tmp_path / str(level))
    assert losses[0] == 0 < losses[-1]
