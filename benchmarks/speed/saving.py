"""How long a checkpoint of 200M parameters, with AdamW's moments and the EMA, holds training up."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cineloom.engine.checkpoint.stored import checkpoint_folder

from .inline import train_with
from .jobs import write_clips
from .timing import Row, duration

MODEL = {"type": "VideoDiT", "dim": 896, "depth": 11, "num_heads": 14, "patch_size": [1, 8, 8]}
EVERY, SAVES = 12, 3  # the interval has to outlast a write


def blocking_save(training: Any, path: Path) -> float:
    """`torch.save`, made as safe from a crash as ours: on the disk before training goes on."""
    own, started = training._updater.optimizations["model"], time.perf_counter()
    state = {"model": training.task.model.state_dict(), "optimizer": own.optimizer.state_dict()}
    with path.open("wb") as file:
        torch.save(state | {"ema": own.ema.weights}, file)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    path.unlink()
    return seconds


def rows() -> Iterator[Row]:
    pauses, updates, blocking = {}, {}, []
    state: dict[str, float] = {}

    def watch(training: Any) -> None:
        step, seconds = training.step, training.metrics["step_s"]
        pauses[step], updates[step] = time.perf_counter() - state.get("ended", 0.0) - seconds, seconds
        if step % EVERY == 0:
            earlier = checkpoint_folder(training.run_dir, step - EVERY)
            assert step == EVERY or earlier.is_dir(), "a write outlasted the interval; raise EVERY"
            blocking.append(blocking_save(training, training.run_dir / "blocking.pt"))
        state["ended"] = time.perf_counter()

    with tempfile.TemporaryDirectory() as scratch:
        clips = write_clips(Path(scratch, "clips"), 1, (64, 64), seconds=1)
        recipe = {
            "run_dir": str(Path(scratch, "run")),
            "data": {"path": str(clips), "resolution": [64, 64], "num_workers": 0},
            "embedder": {"type": "HashEmbedder"},
            "model": MODEL,
            "diffusion": {"type": "GaussianDiffusion"},
            "ema": {"decay": 0.999},
            "train": {"steps": EVERY * (SAVES + 1) - 1},
            "checkpoint": {"every": EVERY, "keep": 1},
        }
        train_with(watch, recipe, {})
    usual = np.median([updates[step] for step in range(3, EVERY)])
    # All the time lost in an interval: the pause, and the updates that the writer slowed.
    intervals = [range(EVERY * n + 1, EVERY * (n + 1)) for n in range(1, SAVES + 1)]
    pause = float(np.median([sum(pauses[step] for step in steps) for steps in intervals]))
    slowed = float(np.median([sum(updates[step] - usual for step in steps) for steps in intervals]))
    peer = float(np.median(blocking))
    name = f"blocking `torch.save`, {duration(peer)}"
    work = "Stall for a checkpoint of 208M parameters"
    yield Row(work, duration(pause), name, f"{pause / peer:.2f} of it", "a third", pause <= peer / 3)
    total = pause + max(0.0, slowed)
    yield Row(
        "The same, with the updates that the writer slows", duration(total), name, f"{total / peer:.2f} of it"
    )
