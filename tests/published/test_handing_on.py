"""The modes of an export's files, and `init_from` under another process."""

import json
import os

import pytest
import torch
from safetensors.torch import save

import cineloom
from cineloom.engine.distributed.mesh import Mesh
from cineloom.engine.distributed.world import World
from cineloom.engine.setup.plan import make_plan
from cineloom.tools.cli import main
from cineloom.utils.config import load_config


@pytest.fixture(scope="module")
def run(models, brief, tmp_path_factory):
    settings = {"model.pretrained": models / "sd", "lora.rank": 2, "train.steps": 1}
    return cineloom.train("t2i", brief | settings | {"run_dir": tmp_path_factory.mktemp("run")})


@pytest.mark.parametrize(("format", "umask"), [("diffusers", 0o022), ("native", 0o007)])
def test_an_exports_files_have_the_umasks_mode(run, tmp_path, format, umask):
    before = os.umask(umask)
    try:
        assert main(["export", str(run), f"--format={format}", f"--out={tmp_path / 'out'}"]) == 0
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.fixture
def warnings_of(tmp_path, caplog):
    def plan(source, diffusion):
        caplog.clear()
        cfg = load_config("t2i", {"run_dir": tmp_path / "next", "init_from": source, "diffusion": diffusion})
        with caplog.at_level("WARNING", "cineloom"):
            make_plan(cfg, Mesh(1, 1), World(torch.device("cpu")))
        return caplog.text

    return plan


def test_init_from_a_run_warns_of_another_process_or_target(run, warnings_of):
    assert '"GaussianDiffusion" -> "FlowMatching"' in warnings_of(run, {"type": "FlowMatching"})
    assert 'diffusion.mean_type: "eps" -> "v"' in warnings_of(run, {"mean_type": "v"})
    assert not warnings_of(run, {"sample_steps": 3, "loss_type": "l1"})


def test_init_from_a_pipeline_warns_of_another_process_than_its_schedulers(models, tmp_path, warnings_of):
    assert '"GaussianDiffusion" -> "FlowMatching"' in warnings_of(models / "sd", {"type": "FlowMatching"})
    assert not warnings_of(models / "sd", {})

    scheduler = {"_class_name": "UniPCMultistepScheduler", "prediction_type": "flow_prediction"}
    weights = "transformer/diffusion_pytorch_model.safetensors"
    config = json.dumps(scheduler).encode()
    for name, content in {
        "scheduler/scheduler_config.json": config,
        weights: save({"w": torch.ones(1)}),
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(content)
    for source in (tmp_path, tmp_path / "transformer", tmp_path / weights):
        assert '"FlowMatching" -> "GaussianDiffusion"' in warnings_of(source, {})
        assert not warnings_of(source, {"type": "FlowMatching"})
