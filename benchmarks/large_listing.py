"""Measures what a long listing costs the real `train` command: time to the first update, and memory.

    python benchmarks/large_listing.py [--rows 1000000 10000000] [--workers 2]

Each listing is a CSV with distinct, unsorted names and captions of about 100 characters. Only the rows that
the run will draw get a file, a hard link to one clip; the run fails if it asks for any other. Memory is the
peak proportional set size (PSS, so Linux only) of the whole process tree, less that with a tiny listing.

It exits 1 if a million rows take over 15 s or add over 500 MB, or if ten million cost over 12 times as much.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from support.clips import write_clip  # noqa: E402
from support.data import Events, of_kind, opened  # noqa: E402
from support.runs import train_arguments  # noqa: E402

from cineloom.engine.data.order import shuffled_rows  # noqa: E402

MILLION, TINY_ROWS, STEPS = 10**6, 100, 50
MAX_SECONDS, MAX_MB, MAX_FACTOR = 15, 500, 12
CAPTION = "A slow aerial shot of a rocky coast at sunrise, with waves that break on the cliffs, take"


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    files_opened: int


def write_data(folder: Path, rows: int) -> Path:
    listing = folder / "clips.csv"
    with listing.open("w") as file:
        file.write("path,text\n")
        file.writelines(f'videos/{n * 2654435761 % 2**32:010d}.mp4,"{CAPTION} {n}"\n' for n in range(rows))
    (folder / "videos").mkdir()
    clip = write_clip(folder / "clip.mp4")
    with opened(folder / "unused", listing) as (splits, batches):
        order = batches.order
        drawn = {draw.row for g in range(2 * STEPS) for draw in order.draws(g)}  # the loader reads ahead
        probed = {next(shuffled_rows(pools, order.seed)) for pools in order.pools.values()}
        for row in drawn | probed:
            os.link(clip, splits["train"].name(row))
    return listing


def tree_megabytes(root: psutil.Process) -> float:
    total = 0
    with suppress(psutil.Error):
        for process in itertools.chain([root], root.children(recursive=True)):
            with suppress(psutil.Error):  # it has just ended
                total += process.memory_full_info().pss
    return total / 1e6


def train(folder: Path, listing: Path, workers: int) -> Cost:
    events, metrics = Events(folder / "events"), folder / "run" / "metrics.jsonl"
    overrides = [f"train.steps={STEPS}", f"data.num_workers={workers}", "data.max_failure_rate=0"]
    command = [sys.executable, ROOT / "train_net.py", *train_arguments(folder / "run", listing, *overrides)]
    with (folder / "errors").open("w+") as errors:
        started, seconds, peak = time.perf_counter(), None, 0.0
        process = subprocess.Popen(command, env=os.environ | events.env, stderr=errors)
        root = psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, tree_megabytes(root))
            if seconds is None and metrics.exists() and metrics.stat().st_size:
                seconds = time.perf_counter() - started
            time.sleep(0.05)
        if process.returncode or seconds is None:
            errors.seek(0)
            sys.exit(errors.read())
    return Cost(seconds, peak, len(set(of_kind("open", events.take()))))


def measure(rows: int, workers: int) -> Cost:
    with tempfile.TemporaryDirectory() as name:
        return train(Path(name), write_data(Path(name), rows), workers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[MILLION, 10 * MILLION])
    parser.add_argument("--workers", type=int, default=2, help="loader workers")
    options = parser.parse_args()
    print("      rows  first update s  peak MB  added MB  files opened")
    tiny, added = measure(TINY_ROWS, options.workers), {}
    for rows in (TINY_ROWS, *options.rows):
        seconds, peak, files = tiny if rows == TINY_ROWS else measure(rows, options.workers)
        added[rows] = seconds, peak - tiny.megabytes
        print(f"{rows:10,}  {seconds:14.1f}  {peak:7.0f}  {added[rows][1]:8.0f}  {files:12,}", flush=True)
    limits = {MILLION: (MAX_SECONDS, MAX_MB)}
    limits[10 * MILLION] = tuple(MAX_FACTOR * cost for cost in added.get(MILLION, limits[MILLION]))
    pairs = [
        pair for rows in limits.keys() & added.keys() for pair in zip(added[rows], limits[rows], strict=True)
    ]
    return int(any(cost > limit for cost, limit in pairs))


if __name__ == "__main__":
    sys.exit(main())
