"""Where the encoders are, and what a cache miss costs, on the pretend device."""

import pytest
from support import pretend, runs
from support.data import Events, of_kind
from support.wan import scaled_down, write_wan

#: Reports which encoders are on the device whenever one of them, or the denoiser, is at work.
WATCHER = """
import os
import torch
from cineloom.utils.resident import Resident

residents, fetch = set(), Resident.fetch
Resident.fetch = lambda self: (residents.add(self), fetch(self))[1]

def watch(module, inputs):
    kind = type(module).__name__
    if kind in ("WanTransformer3DModel", "WanEncoder3d", "WanDecoder3d", "UMT5Stack"):
        encoders = [resident.encoder for resident in residents]
        there = [type(each).__name__ for each in encoders if any(p.is_cuda for p in each.parameters())]
        with open(os.environ["EVENTS"], "a") as log:
            print("works", kind, *sorted(there), file=log)

torch.nn.modules.module.register_module_forward_pre_hook(watch)
"""
ALONE = {
    "WanTransformer3DModel",
    "WanEncoder3d AutoencoderKLWan",
    "WanDecoder3d AutoencoderKLWan",
    "UMT5Stack T5Embedder",
}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return write_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture
def arguments(wan, clips, tmp_path):
    (tmp_path / "watcher.py").write_text(WATCHER)
    settings = scaled_down(tmp_path / "run", clips, wan) | {"device": "cuda", "train.steps": 2}
    settings |= {
        "imports": f"[{tmp_path / 'watcher.py'}]",
        "data.batch_sizes": 2,
        "diffusion.sample_steps": 1,
    }
    return ["--cfg", "wan_lora", "log.report=false", *(f"{key}={value}" for key, value in settings.items())]


@pytest.mark.parametrize("cache", ["auto", "false"])
def test_offloaded_encoders_are_on_the_device_only_at_work_and_alone(arguments, tmp_path, cache):
    events = Events(tmp_path / "events")
    options = ["train.offload_encoders=true", f"data.cache={cache}", "preview.every=2", "preview.count=1"]
    pretend.run("train", *arguments, *options, env=events.env)
    assert set(of_kind("works", events.take())) == ALONE
    if cache == "auto":
        sample = ["sample", tmp_path / "run", "--prompt", "a", "--out", tmp_path / "out"]
        pretend.run(*sample, "train.offload_encoders=true", env=events.env)
        assert set(of_kind("works", events.take())) == ALONE - {"WanEncoder3d AutoencoderKLWan"}


def test_misses_add_no_wait_and_the_last_updates_are_written_too(arguments, tmp_path):
    events, shared = Events(tmp_path / "events"), f"data.cache={tmp_path / 'cache'}"
    options = [*arguments, shared, "train.offload_encoders=false"]
    pretend.run("train", *options, env=events.env)  # it fails if an update waits twice
    did = of_kind("works", events.take())
    stayed = did[did.index("WanEncoder3d AutoencoderKLWan T5Embedder") :]
    assert all(line.endswith("AutoencoderKLWan T5Embedder") for line in stayed)

    pretend.run("train", *options, f"run_dir={tmp_path / 'again'}", env=events.env)
    assert set(of_kind("works", events.take())) == {"WanTransformer3DModel"}
    runs.assert_same_state(tmp_path / "again", tmp_path / "run")
