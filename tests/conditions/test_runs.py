"""Training with conditions, and sampling with any subset of them."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import gradients, jobs, pretrained, runs

import cineloom
from cineloom.modules.models.layers.condition_encoders import ConditionEncoders
from cineloom.utils.interfaces.conditions import ConditionShape, Given

PLAIN = "conditions=[first_frame, masked_video, edges, motion]"
LATENT = (
    "auto_encoder={type: AutoencoderKL, block_out_channels: [8, 8], norm_num_groups: 4, layers_per_block: 1}"
)
MODELS = pytest.mark.parametrize("model", [[], runs.UNET], ids=["transformer", "unet"])

PLUGIN = """
from cineloom import CONDITION

@CONDITION.register_class()
class Brightness:
    channels = 1

    def __call__(self, pixels):
        return pixels.mean(dim=1, keepdim=True)

@CONDITION.register_class()
class Tint:
    channels, is_vector = 3, True

    def __call__(self, pixels):
        return pixels.mean(dim=(2, 3, 4))

@CONDITION.register_class()
class Misshapen(Brightness):
    channels = 2
"""


@pytest.fixture(scope="module")
def trained(clips, tmp_path_factory):
    run = tmp_path_factory.mktemp("conditioned")
    runs.train(run, clips, PLAIN, LATENT, "preview={every: 6, count: 1}", "task.p_keep_all=0.5")
    return run


@MODELS
def test_adding_conditions_to_a_trained_model_changes_nothing_at_first(model, clips, tmp_path):
    base = ["train.steps=2", "ema.decay=0", *model]
    runs.train(tmp_path / "base", clips, *base, "conditions=[edges]", "task.p_keep_all=0.9")
    again = [*base, f"init_from={tmp_path / 'base'}", "optimizer.lr=0"]
    runs.train(tmp_path / "more", clips, *again, PLAIN)
    file = clips / "clip00.mp4"
    before = cineloom.load(tmp_path / "base").generate("a", conditions={"edges": file}, as_float=True)
    everything = dict.fromkeys(("first_frame", "masked_video", "edges", "motion"), file)
    after = cineloom.load(tmp_path / "more").generate("a", conditions=everything, as_float=True)
    np.testing.assert_allclose(after, before, atol=1e-6)
    assert not np.array_equal(before, cineloom.load(tmp_path / "base").generate("a", as_float=True))


def test_new_conditions_leave_the_first_loss_as_it_was(trained, clips, tmp_path):
    runs.train(tmp_path, clips, LATENT, "train.steps=1")
    assert runs.losses(tmp_path)[0] == runs.losses(trained)[0]


def test_each_condition_changes_the_sample_and_repeats(trained, clips):
    pipeline, file = cineloom.load(trained), clips / "clip01.mp4"
    subsets = [{}, *({name: file} for name in ("first_frame", "masked_video", "edges", "motion"))]
    made = [pipeline.generate("a clip", conditions=subset, as_float=True).tobytes() for subset in subsets]
    assert len(set(made)) == len(subsets)
    assert pipeline.generate("a clip", first_frame=file, as_float=True).tobytes() == made[1]


def test_sample_takes_a_first_frame_of_any_size_and_needs_no_prompt_with_a_condition(
    trained, clips, tmp_path
):
    Image.new("RGBA", (50, 31), "red").save(tmp_path / "a=b.png")
    given = ["--first-frame", tmp_path / "a=b.png", "--condition", f"edges={tmp_path / 'a=b.png'}"]
    jobs.run(
        "sample", trained, "--out", tmp_path / "out", *given, "--condition", f"motion={clips}/clip00.mp4"
    )
    assert cineloom.read_clip(tmp_path / "out/0000.mp4", 4, 8).shape == (4, 16, 16, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --prompt or --prompts, or a condition"),
        (["--first-frame", "absent.png"], "condition first_frame: absent.png: missing"),
        (["--condition", "edges=~no-such-user/a.mp4"], "~no-such-user/a.mp4: missing"),
        (["--condition", "depth=x.png"], "condition depth: the model has no such condition"),
        (["--first-frame", "x.png", "--condition", "first_frame=x.png"], "is given twice"),
        (["--first-frame", __file__, "--frames", "1"], "applies to clips of 2 frames or more"),
    ],
)
def test_a_mistake_in_sampling_exits_2(arguments, message, trained, tmp_path):
    assert message in jobs.run("sample", trained, "--out", tmp_path / "out", *arguments, expect=2).err


def test_a_file_is_framed_as_the_training_clips_were(trained, tmp_path):
    wide = np.zeros((16, 64, 3), np.uint8)
    wide[:, :16] = 255  # a centre crop would lose this
    Image.fromarray(wide).save(tmp_path / "wide.png")
    for crop, has_edge in (("center", False), ("stretch", True)):
        task = cineloom.load(trained, overrides={"data.dataset.crop": crop}).task
        for file in (wide, tmp_path / "wide.png"):
            assert task.read_conditions({"edges": file}, task.buckets[1])["edges"].any() == has_edge


def test_a_preview_has_a_sample_for_each_condition(trained):
    frames = cineloom.read_clip(trained / "samples/step_00000006/0000.mp4", 1, 8)
    assert frames.shape[2] == (3 + 4) * 96


def test_the_cache_changes_nothing(trained, clips, tmp_path):
    runs.train(tmp_path, clips, PLAIN, LATENT, "task.p_keep_all=0.5", "data.cache=auto")
    runs.assert_same_state(trained, tmp_path, 1e-3)


@pytest.mark.parametrize(("strategy", "model"), [("ddp", []), ("fsdp", runs.UNET)])
def test_two_ranks_equal_one_with_accumulation(strategy, model, clips, tmp_path):
    common = gradients.shaken_start(tmp_path, clips, PLAIN, *model)
    common += [gradients.SGD, "train.steps=3", "task.p_keep_all=0.5"]
    runs.train(tmp_path / "one", clips, *common, "train.grad_accum=2")
    runs.train(tmp_path / "two", clips, *common, f"parallel.strategy={strategy}", ranks=2)
    runs.assert_same_state(tmp_path / "one", tmp_path / "two", 2e-4)
    gradients.assert_same(tmp_path / "two", tmp_path / "one", 1e-3)


def test_a_resume_is_exact_and_refuses_other_conditions(clips, tmp_path):
    runs.train(tmp_path / "whole", clips, PLAIN)
    runs.train(tmp_path / "parts", clips, PLAIN, "train.steps=3")
    assert "cannot continue" in runs.train(tmp_path / "parts", clips, "conditions=[edges]", expect=2).err
    runs.train(tmp_path / "parts", clips, PLAIN)
    runs.assert_same_state(tmp_path / "whole", tmp_path / "parts")
    rarer = PLAIN.replace("edges", "{type: edges, p_drop: 0.9}")
    assert "Changed since then" in runs.train(tmp_path / "parts", clips, rarer, "train.steps=7").err


def test_published_networks_stay_frozen_and_travel_with_an_export(clips, tmp_path):
    style, depth = (
        pretrained.write_clip(tmp_path / "n/clip"),
        pretrained.write_depth_model(tmp_path / "n/depth"),
    )
    chosen = f"conditions=[{{type: style, pretrained: {style}}}, {{type: depth, pretrained: {depth}}}]"
    runs.train(tmp_path / "run", clips, chosen, "train.steps=3", "task.p_keep_all=0.9")
    assert not any("network" in name for name in runs.tensors(tmp_path / "run"))
    given = dict.fromkeys(("style", "depth"), clips / "clip00.mp4")
    expected = cineloom.load(tmp_path / "run").generate("a", conditions=given, as_float=True)
    assert not np.array_equal(expected, cineloom.load(tmp_path / "run").generate("a", as_float=True))

    jobs.run("export", tmp_path / "run", "--out", tmp_path / "export")
    refusal = jobs.run("export", tmp_path / "run", "--out", tmp_path / "no", "--format", "vgen", expect=2)
    assert "has no place for the model's conditions" in refusal.err
    shutil.rmtree(tmp_path / "n")
    found = cineloom.load(tmp_path / "export").generate("a", conditions=given, as_float=True)
    np.testing.assert_array_equal(found, expected)


def test_a_new_condition_is_one_decorated_class(clips, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    imports = f"imports=[{tmp_path / 'mine.py'}]"
    runs.train(tmp_path / "run", clips, imports, "conditions=[Brightness, {type: Tint, name: items}]", LATENT)
    weights = runs.latest(tmp_path / "run").weights()
    assert weights["conditions.Brightness.out.weight"].any()
    assert weights["conditions.items.2.weight"].any()
    given = [f"--condition={name}={clips}/clip00.mp4" for name in ("Brightness", "items")]
    jobs.run("sample", tmp_path / "run", "--out", tmp_path / "out", *given)
    result = runs.train(tmp_path / "bad", clips, imports, "conditions=[Misshapen]", expect=2)
    assert "Misshapen should give a tensor of" in result.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["conditions=[edge]"], "conditions[0].type: unknown CONDITION type 'edge'. Did you mean 'edges'?"),
        (["conditions=[{type: edges, pdrop: 1}]"], "Did you mean 'p_drop'?"),
        (["conditions=[edges, edges]"], "conditions[1]: there is a edges already"),
        (["conditions=[depth]"], "conditions[0].pretrained: depth needs this argument"),
        (["conditions=[motion]", "data.frame_lens=[1,1]"], "motion needs longer clips"),
        (["conditions=[edges]", "model={type: UNet2D}"], "the model UNet2D takes none"),
    ],
)
def test_a_mistake_in_the_config_exits_2(overrides, message, clips, tmp_path):
    assert message in runs.train(tmp_path, clips, *overrides, expect=2).err


def test_a_causal_autoencoders_first_frame_has_a_latent_of_its_own():
    encoders = pretrained.shaken(ConditionEncoders({"c": ConditionShape(1, (4, 2))}, (1, 1, 1), 8, 8))

    def encoded(values):
        return encoders(
            {"c": Given(values, torch.tensor([1]))}, torch.zeros(2, 3, 2, 2, 8), torch.zeros(2, 8)
        )[0]

    values = torch.zeros(1, 1, 9, 4, 4)
    before = encoded(values)
    values[:, :, 1] = 1
    assert (encoded(values) != before).flatten(2).any(dim=2).tolist() == [[False] * 3, [False, True, False]]
