"""The first release's run folders, exports and caches open and continue."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import jobs
from support.first_release import RECORDED, assert_same_curves, trains_on_stored_clips

import cineloom

AS_STORED = [(name, record["ranks"]) for name, record in RECORDED["stopped"].items()]


def put_back(work, name):
    return shutil.copytree(work / "stopped" / name, work / "runs" / name, symlinks=True)


@trains_on_stored_clips
@pytest.mark.parametrize(("name", "ranks"), [*AS_STORED, ("fsdp", 1)])
def test_a_stopped_run_continues_and_ends_like_the_releases_unbroken_one(work, name, ranks):
    run = put_back(work, name)
    result = jobs.run("train", "--cfg", f"{name}.yaml", cwd=work, ranks=ranks)
    assert "Resuming from step 4" in result.err
    assert "listing has changed" not in result.err and "reads differently" not in result.err
    assert "ema.warmup" not in result.err and "recipes" not in result.err
    assert_same_curves(run, RECORDED["stopped"][name]["curves"])

    moved_plugins = ["imports=[own_task.py]"] if name == "own_task" else []  # its best is a stored checkpoint
    jobs.run("export", run, "--out", "export", *moved_plugins, cwd=work)
    ours, theirs = (
        {path.relative_to(folder).as_posix(): load_file(path) for path in folder.rglob("*.safetensors")}
        for folder in (work / "export", work / "exports" / name)
    )
    assert "model.safetensors" in theirs
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("folder", ["exports/ddp", "stopped/ddp", "stopped/fsdp", "stopped/lora"])
def test_a_stored_model_samples_what_the_release_sampled(work, folder):
    moved_base = {"init_from": work / "exports/ddp"} if folder == "stopped/lora" else {}
    pipeline = cineloom.load(work / folder, overrides={"device": "cpu", **moved_base})
    with np.load(work / "samples/stored.npz") as expected:
        found = pipeline.generate("clip number 3", as_float=True)
        np.testing.assert_allclose(found, expected[folder], rtol=0, atol=1e-3)


@trains_on_stored_clips
def test_init_from_takes_an_export_with_its_autoencoder(work):
    jobs.run("train", "--cfg", "from_export.yaml", cwd=work)
    assert_same_curves(work / "runs/from_export", RECORDED["repeated"]["from_export"]["curves"])
    assert not (work / "runs/from_export/auto_encoder").exists()


def test_the_releases_cache_is_reused(work):
    put_back(work, "ddp")
    assert jobs.run("cache", "--cfg", "ddp.yaml", cwd=work).out.strip() == "encoded 0, reused 12"


def test_the_report_reads_the_releases_runs(work):
    jobs.run("report", "stopped/ddp", "stopped/fsdp", "--out", "both.html", cwd=work)
    page = (work / "both.html").read_text()
    assert "val_loss" in page and "FlowMatching" in page
