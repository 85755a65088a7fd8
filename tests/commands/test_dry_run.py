import re

import pytest
from support import jobs, runs

FULL_SIZE = [
    "model={type: UNet3D, context_dim: 1024}",
    "embedder.dim=1024",
    "auto_encoder={type: Eighth}",
    "data={resolution: [448, 256], frame_lens: [1, 16], batch_sizes: {16: 1}}",
    "device=cuda",
]
EIGHTH = """
import torch
from cineloom import AUTO_ENCODER

@AUTO_ENCODER.register_class()
class Eighth(torch.nn.Module):
    latent_channels, spatial_compression, temporal_compression = 4, 8, 1
"""


def dry_run(tmp_path, *overrides):
    return jobs.run(
        "train", *runs.train_arguments(tmp_path / "run", tmp_path / "nowhere", *overrides), "--dry-run"
    ).out


def gigabytes(plan):
    return {
        name.strip(): float(size) for name, size in re.findall(r"^  ([a-zA-Z ]+?) +([\d.]+) GB$", plan, re.M)
    }


def test_a_dry_run_needs_no_data_and_writes_nothing(tmp_path):
    plan = dry_run(tmp_path, "parallel.nproc=4")
    assert "type: VideoDiT" in plan
    assert "0: 1 frame at 8 fps, 16x16, batch 3, ranks 0, 2" in plan
    assert "1: 4 frames at 8 fps, 16x16, batch 2, ranks 1, 3" in plan
    assert not list(tmp_path.iterdir())


def test_the_full_size_unet_is_counted_and_estimated_for_a_cluster(tmp_path):
    (tmp_path / "eighth.py").write_text(EIGHTH)
    common = [f"imports=[{tmp_path}/eighth.py]", *FULL_SIZE, "parallel.nproc=8"]
    plan = dry_run(tmp_path, *common)
    assert "\nparameters: 1411233860\n" in plan
    ddp = gigabytes(plan)
    assert (ddp["weights"], ddp["optimizer state"], ddp["EMA"]) == (5.64, 11.29, 0.706)
    assert ddp["peak"] == pytest.approx(sum(ddp.values()) - ddp["peak"], abs=0.05)

    lean = gigabytes(
        dry_run(tmp_path, *common, "parallel.strategy=fsdp", "train.activation_checkpointing=full")
    )
    assert (lean["weights"], lean["optimizer state"], lean["EMA"]) == (0.706, 1.41, 0.706)
    assert 0 < lean["activations"] < ddp["activations"] / 2
