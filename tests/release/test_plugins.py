"""Plugins that were written for the first release give what they gave there."""

import numpy as np
import pytest
from PIL import Image
from support import jobs
from support.first_release import RECORDED, assert_same_curves, trains_on_stored_clips

KINDS = ("documented_", "vgen_", "own_", "subclassed_")


def called(work):
    return set((work / "calls.txt").read_text().split())


def pixels(path):
    with Image.open(path) as picture:
        return np.asarray(picture, int)


@trains_on_stored_clips
@pytest.mark.parametrize("name", [name for name in RECORDED["repeated"] if name.startswith(KINDS)])
def test_plugins_run_unchanged(work, name):
    recorded = RECORDED["repeated"][name]
    sampled_then = (work / "samples").rename(work / "sampled_then")
    (work / "calls.txt").touch()
    jobs.run("train", "--cfg", f"{name}.yaml", "ema.warmup=false", cwd=work)  # which the release lacked
    assert_same_curves(work / "runs" / name, recorded["curves"])

    for command, printed in recorded["printed"].items():
        assert jobs.run(*command.split(), cwd=work).out == printed, command
        if command.startswith("sample"):
            ours, theirs = (pixels(top / name / "0000.png") for top in (work / "samples", sampled_then))
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1)
    assert set(recorded["calls"]) - called(work) == set()


def test_a_dry_run_asks_a_task_for_its_example_inputs(work):
    jobs.run("train", "--cfg", "own_task.yaml", "--dry-run", cwd=work)
    assert "Spelling.example_inputs" in called(work)


def test_a_resume_may_change_what_a_model_calls_adjustable(work):
    arguments = ["--cfg", "own_task.yaml", "run_dir=stopped/own_task", "model.dropout=0.1"]
    assert "model.dropout: 0.0 -> 0.1" in jobs.run("train", *arguments, cwd=work).err


def test_an_export_opens_with_its_own_copy_of_the_plugins(work):
    for file in work.glob("*.py"):
        file.unlink()
    printed = RECORDED["repeated"]["own_task"]["printed"]["predict runs/own_task face --beams 2"]
    assert jobs.run("predict", "exports/own_task", "face", "--beams", 2, cwd=work).out == printed


def test_a_task_that_only_reads_the_cache_needs_no_encode(work):
    plugin = work / "own_task.py"
    plugin.write_text(plugin.read_text().replace("def encode(self, items)", "def unused(self, items)"))
    assert "Finished at step 1" in jobs.run("train", "--cfg", "own_task.yaml", "train.steps=1", cwd=work).err
