"""The plugins of docs/diffusion.md, as the page has them."""

import re
import runpy

import pytest
import torch
from support import jobs, runs
from support.data import PLUGINS

from cineloom import SAMPLER
from cineloom.modules.diffusion import FlowMatching
from cineloom.utils.media.read import read_clip

PREVIEWS = ["preview.every=2", "preview.prompts=[a cat]", "preview.count=1"]
FLOW = "diffusion={type: FlowMatching, sample_steps: 2}"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """A folder with each example under the name that its first line gives."""
    folder, text = tmp_path_factory.mktemp("page"), (jobs.ROOT / "docs/diffusion.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", text, re.DOTALL):
        (folder / name).write_text(code)
    return folder


def sample(run_dir, out, *overrides, prompt="a cat"):
    jobs.run("sample", run_dir, "--prompt", prompt, "--out", out, "--frames", 1, *overrides)
    return read_clip(out / "0000.png", 1, 1).tolist()


def previews(run_dir):
    return sorted(path.name for path in max((run_dir / "samples").iterdir()).glob("*.mp4"))


def test_heun_is_of_second_order(page, monkeypatch):
    monkeypatch.setattr(SAMPLER, "_targets", dict(SAMPLER._targets))
    runpy.run_path(page / "heun.py")

    def error(sampler, steps):  # this flow takes 1 to 1 / e
        end = FlowMatching(sampler=sampler).sample(lambda x, t: x, torch.ones(1, 1), steps=steps)
        return abs(end.item() - 1 / torch.e)

    assert error("euler", 8) / error("euler", 16) == pytest.approx(2, rel=0.15)
    assert error("heun", 8) / error("heun", 16) == pytest.approx(4, rel=0.25)


@pytest.mark.parametrize("process", ["diffusion.mean_type=v", FLOW])
def test_a_sampler_takes_over_a_run_for_sample_and_for_previews_on_two_ranks(page, clips, tmp_path, process):
    run_dir, heun = tmp_path / "run", [f"imports=[{page / 'heun.py'}]", "diffusion.sampler=heun"]
    runs.train(run_dir, clips, process, "train.steps=3")
    before, overridden = sample(run_dir, tmp_path / "a"), sample(run_dir, tmp_path / "b", *heun)
    assert overridden != before
    assert sample(run_dir, tmp_path / "c", heun[0], "diffusion.sampler={type: heun, correction: 0}") == before
    runs.train(run_dir, clips, process, "train.steps=4", *heun, *PREVIEWS, "train.grad_accum=1", ranks=2)
    assert [line["step"] for line in runs.metrics(run_dir)] == [1, 2, 3, 4]
    assert previews(run_dir) == ["0000.mp4", "0001.mp4"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("diffusion.sampler=huen", "Did you mean 'heun'?"),
        ("diffusion.sampler={type: heun, corection: 1}", "diffusion.sampler.corection: heun has no such"),
        (
            "diffusion.sampler={type: ddim, eta: 2}",
            "diffusion.sampler.eta: should be less than or equal to 1",
        ),
        ("task={type: MotionLoss, wieght: 1}", "Did you mean 'weight'?"),
        ("task={type: MotionLoss, pzero: 1}", "Did you mean 'p_zero'?"),
        ("task={type: MotionLoss, p_zero: 2}", "task.p_zero: should be less than or equal to 1"),
    ],
)
def test_a_mistake_is_refused_with_the_config(page, clips, tmp_path, override, message):
    imports = f"imports=[{page / 'heun.py'}, {page / 'motion_loss.py'}]"
    assert message in runs.train(tmp_path / "run", clips, imports, override, expect=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("process", ["diffusion.mean_type=v", FLOW])
def test_a_subclass_keeps_previews_evaluation_conditions_the_cache_and_sample(page, clips, tmp_path, process):
    # An attribute may have the name of a method that the task leaves at its default.
    (tmp_path / "mine.py").write_text(
        (page / "motion_loss.py").read_text().replace("motion_weight", "weight")
    )
    runs.train(
        run_dir := tmp_path / "run",
        clips,
        process,
        PLUGINS.replace("]", f", {tmp_path / 'mine.py'}]"),
        "task={type: MotionLoss, weight: 0.5, guide_scale: 2}",
        "auto_encoder={type: TinyEncoder}",
        "conditions=[first_frame]",
        "data.cache=auto",
        f"data.val_path={clips}",
        "eval={every: 2, max_samples: 2, metrics: [motion]}",
        "train.steps=2",
        *PREVIEWS,
    )
    assert {"val_loss", "val_loss_t0_250", "val_loss_t750_1000", "val_motion"} <= runs.metrics(run_dir)[
        -1
    ].keys()
    assert previews(run_dir) == ["0000.mp4", "0001.mp4"]
    assert list((run_dir / "cache/v1").glob("??/*"))
    plain = sample(run_dir, tmp_path / "plain", "task={type: diffusion, guide_scale: 2}")
    assert sample(run_dir, tmp_path / "own") == plain


def test_further_tensors_train_alike_from_the_cache_and_steer_sampling(page, clips, tmp_path):
    recipe = [f"imports=[{page / 'pooled.py'}]", "embedder={type: Letters}", "model={type: PooledNet}"]
    cache = f"data.cache={tmp_path / 'cache'}"
    for name, setting in {"plain": "data.cache=false", "cold": cache, "warm": cache}.items():
        runs.train(tmp_path / name, clips, *recipe, setting)
        assert runs.losses(tmp_path / name) == pytest.approx(runs.losses(tmp_path / "plain"), abs=1e-6)
    assert sample(tmp_path / "warm", tmp_path / "a") != sample(
        tmp_path / "warm", tmp_path / "b", prompt="zzzz"
    )
