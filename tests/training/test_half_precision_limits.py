"""Outputs that overflow in float16, and CPUs that have no instructions for half precision."""

import pytest
import torch
from support import captioners, jobs, runs

import cineloom
from cineloom import UserError
from cineloom.tools.cli import main

# Its activations fit bfloat16. In float16 they overflow, but only outside training.
PLUGIN = """
import torch
from cineloom import MODEL

@MODEL.register_class()
class Loud(torch.nn.Module):
    def __init__(self, in_dim):
        super().__init__()
        self.first, self.second = torch.nn.Conv3d(in_dim, 8, 1), torch.nn.Conv3d(8, in_dim, 1)

    def forward(self, x, t, y):
        gain = 1 if self.training else 2**20
        return self.second(self.first(x) * gain) / gain
"""


@pytest.fixture(scope="module")
def loud(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loud")
    (folder / "loud.py").write_text(PLUGIN)
    options = [f"imports=[{folder / 'loud.py'}]", "model={type: Loud}", "train={steps: 2, precision: fp16}"]
    options += [
        f"data.val_path={clips}",
        "eval={every: 2, max_samples: 2, metric_samples: 2, metrics: [motion]}",
    ]
    options += ["preview={every: 2, count: 1}", "checkpoint.best=val_motion"]
    return folder / "run", runs.train(folder / "run", clips, *options)


def test_a_sound_run_goes_on_and_tells_of_previews_and_metrics_that_overflow(loud):
    run, result = loud
    assert runs.saved_steps(run) == [2] and (run / "samples/step_00000002/sheet.png").is_file()
    warnings = [line for line in result.err.splitlines() if "not finite" in line and "fp16" in line]
    assert any("previews of step 2" in line for line in warnings)
    assert any("eval.metrics" in line for line in warnings) and runs.metrics(run)[-1]["val_motion"] is None


def test_sample_names_the_precision_and_writes_nothing(loud, tmp_path):
    command = ["sample", loud[0], "--prompt", "a", "--out", tmp_path]
    assert "train.precision=bf16 or fp32 in place of fp16" in jobs.run(*command, expect=2).err
    assert not any(tmp_path.iterdir())
    jobs.run(*command, "train.precision=bf16")


@pytest.mark.parametrize("recipe", ["caption", "caption_git"])
def test_predict_names_the_precision(recipe, tmp_path):
    pictures = captioners.write_pictures(tmp_path / "pictures", 1)
    settings = {
        "run_dir": tmp_path / "run",
        "data.path": pictures,
        "data.resolution": [24, 24],
        "device": "cpu",
    }
    settings |= {"train.steps": 1, "data.batch_sizes": 1, "data.num_workers": 0, "log.report": False}
    settings |= {"eval.every": 0, "checkpoint.best": None, "task.max_tokens": 3}
    if recipe == "caption_git":
        settings["model.pretrained"] = captioners.write_git(tmp_path / "git")
    pipeline = cineloom.load(cineloom.train(recipe, settings), overrides=["train.precision=fp16"])
    assert len(pipeline.predict(pictures / "red0.png")) == 1
    for parameter in pipeline.model.parameters():
        parameter.mul_(1e7)
    with pytest.raises(UserError, match=r"scores are not finite.*fp16"):
        pipeline.predict(pictures / "red0.png")


@pytest.mark.parametrize(
    ("precision", "instructions", "warns"),
    [("bf16", "avx512_f", True), ("fp16", "amx_bf16", True), ("bf16", "bf16", False), ("fp32", "sse", False)],
)
def test_half_precision_on_a_cpu_without_its_instructions_gets_a_warning(
    precision, instructions, warns, clips, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True, "avx512_bf16": False})
    train = ["train", *runs.train_arguments(tmp_path, clips, "train.steps=1", f"train.precision={precision}")]
    for command in (train, ["sample", tmp_path, "--prompt", "a", "--out", tmp_path / "out"]):
        assert main(list(map(str, command))) == 0
        assert capsys.readouterr().err.count(f"This CPU has no {precision} instructions") == warns
