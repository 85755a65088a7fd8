"""Two ranks: how well their work is balanced, and how much faster they are than one."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .jobs import watch, write_clips
from .timing import Row, duration, speedup

WARM_UP = 2  # updates that are not counted
MOST_IMBALANCE, LEAST_SCALING = 0.1, 1.8

# A product that fits in a core's cache, so two copies of it compete only for what the cores share.
PURE_WORK = """
import time, torch
torch.set_num_threads(1)
a = torch.randn(256, 256)
print(flush=True)
input()
started = time.perf_counter()
for _ in range(5000):
    a @ a
print(time.perf_counter() - started)
"""


def recipe(clips: Path, frame_lens: list[int], batch_sizes: object) -> dict[str, Any]:
    data = {"path": str(clips), "resolution": [64, 64], "num_workers": 0, "cache": "auto"}
    data |= {"frame_lens": frame_lens, "sample_fps": [8] * len(frame_lens), "batch_sizes": batch_sizes}
    return {
        "data": data | {"max_batch_size": 64},
        "embedder": {"type": "HashEmbedder"},
        "model": {"type": "VideoDiT", "dim": 192, "depth": 4, "num_heads": 3, "patch_size": [1, 8, 8]},
        "diffusion": {"type": "GaussianDiffusion"},
        "ema": {"decay": 0.999},
        "train": {"steps": WARM_UP + 10},
    }


def imbalance(times: dict[str, Any]) -> float:
    """The share of an update for which the less busy rank waits, in the mean over the updates."""
    busy = np.array(times["busy"])[:, WARM_UP:]
    return float(np.mean(1 - busy.min(axis=0) / busy.max(axis=0)))


def balance() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        clips = write_clips(Path(scratch, "clips"), 8, (64, 64), seconds=2.5)
        # The table gives both ranks the same number of frames, and so of tokens.
        table, auto = (watch(recipe(clips, [1, 16], s), "parallel.nproc=2") for s in ({1: 64, 16: 4}, "auto"))
    yield Row(
        "Waiting between an image rank and a video rank",
        "`auto` chose {} and {}".format(*auto["batch_sizes"].values()),
        f"equal tokens (64 and 4), {imbalance(table):.1%}",
        f"{imbalance(auto):.1%}",
        f"under {MOST_IMBALANCE:.0%}",
        imbalance(auto) < MOST_IMBALANCE,
    )


def pure_work(copies: int) -> float:
    options: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", PURE_WORK], **options) for _ in range(copies)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return max(float(process.communicate()[0]) for process in processes)


def scaling() -> Iterator[Row]:
    """One rank accumulates two micro-batches, so both sides make the very same updates."""
    updates: dict[int, list[float]] = {1: [], 2: []}
    products: dict[int, list[float]] = {1: [], 2: []}
    with tempfile.TemporaryDirectory() as scratch:
        job = recipe(write_clips(Path(scratch, "clips"), 8, (64, 64), seconds=2.5), [16], 3)
        for ranks in (1, 2, 1, 2):
            wall = watch(job, f"parallel.nproc={ranks}", f"train.grad_accum={2 // ranks}")["wall"]
            updates[ranks] += wall[0][WARM_UP:]
            products[ranks].append(pure_work(ranks))
    one, two = (float(np.median(updates[ranks])) for ranks in (1, 2))
    yield speedup("An update on two ranks", two, "one rank", one, LEAST_SCALING)
    alone, together = (min(products[copies]) for copies in (1, 2))
    work = "The machine's own limit: unconnected products on two cores"
    yield Row(
        work, "", f"{duration(alone)} alone, {duration(together)} as two", f"{2 * alone / together:.2f}x"
    )
