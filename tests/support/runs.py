"""A tiny recipe, and readers for what a run leaves behind."""

import json
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from support import jobs

from cineloom.engine.checkpoint.stored import Checkpoint, file_digest, list_checkpoints
from cineloom.engine.checkpoint.tensors import read_tensors
from cineloom.engine.profiling.speed import MEASURED
from cineloom.utils.media.write import write_video

TINY = Path(__file__).with_name("tiny.yaml")
UNET = [
    "model={type: UNet3D, dim: 32, dim_mult: [1, 2], num_res_blocks: 1, attn_scales: [1], "
    "num_heads: 2, head_dim: 8}"
]


def write_clips(folder, count, frames=8, size=(16, 16), seed=0, prefix="clip"):
    """Sidecar clips of drifting blocks, all different."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        blocks = rng.integers(40, 256, (size[1] // 4, size[0] // 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)
        clip = np.stack([np.roll(blocks, shift, axis=1) for shift in range(frames)])
        write_video(folder / f"{prefix}{number:02d}.mp4", clip, 8)
        (folder / f"{prefix}{number:02d}.txt").write_text(f"{prefix} number {number}")
    return folder


def train_arguments(run_dir, data, *overrides):
    """The report is left out, since it would take a third of the job's time."""
    return ["--cfg", TINY, f"run_dir={run_dir}", f"data.path={data}", "log.report=false", *overrides]


def train(run_dir, data, *overrides, **options):
    """Train the tiny recipe. `options` are those of `jobs.run`."""
    return jobs.run("train", *train_arguments(run_dir, data, *overrides), **options)


def saved_steps(run_dir):
    return sorted(int(folder.name.removeprefix("step_")) for folder in list_checkpoints(run_dir))


def latest(run_dir):
    return Checkpoint(list_checkpoints(run_dir)[0])


def tensors(checkpoint):
    """All of a checkpoint's tensors, or of a run's latest: weights, EMA and optimizer state."""
    checkpoint = checkpoint if isinstance(checkpoint, Checkpoint) else latest(checkpoint)
    digests = tuple(file_digest(path) for path in sorted(checkpoint.folder.iterdir()) if path.is_file())
    return {key: tensor.clone() for key, tensor in _read(checkpoint.folder, digests).items()}


@lru_cache(4)
def _read(folder, digests):
    """A reference run is compared again and again, and reading the UNet's tensors takes a second."""
    loaded = {key: torch.empty_like(like, device="cpu") for key, like in Checkpoint(folder).tensors.items()}
    read_tensors(folder, loaded)
    return loaded


def assert_same_state(one, other, tolerance=0.0):
    torch.testing.assert_close(tensors(one), tensors(other), rtol=tolerance, atol=tolerance)


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics(run_dir):
    """The lines of `metrics.jsonl`, without the timing."""
    return [
        {k: v for k, v in line.items() if k not in MEASURED} for line in json_lines(run_dir / "metrics.jsonl")
    ]


def losses(run_dir):
    return [line["loss"] for line in metrics(run_dir)]
