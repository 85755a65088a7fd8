"""Measures `data_wait` of the real `train` command: from local files, and from S3 cold and warm.

    python benchmarks/object_storage.py [--steps 60] [--repeats 3] [--latency-ms 20] [--workers 1]

The server is moto on loopback, in this process, and waits before each answer as a distant one would. No clip
is drawn twice in a run, so the cold one downloads every sample. The first updates are left out. It prints the
median of the repeats, which take turns, and exits 1 if a warm run waits over 2 points more than a local one.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from support import runs  # noqa: E402
from support.s3 import Server  # noqa: E402

WARM_UP, BATCH, MAX_POINTS = 5, 2, 2.0
RECIPE = [
    "data.resolution=[64, 64]",
    "data.frame_lens=[8]",
    "data.sample_fps=[8]",
    f"data.batch_sizes={BATCH}",
    "data.val_fraction=0",
    "data.max_failure_rate=0",
    "model.dim=64",
    "model.patch_size=[1, 8, 8]",
    "model.depth=4",
]


class Cost(NamedTuple):
    wait_percent: float
    update_ms: float
    requests: int


def train(
    folder: Path, data: object, server: Server, options: argparse.Namespace
) -> tuple[Cost, list[float]]:
    """What a run cost, and its losses."""
    shutil.rmtree(run_dir := folder / "run", ignore_errors=True)
    keys = [f"train.steps={options.steps}", f"data.num_workers={options.workers}"]
    arguments = runs.train_arguments(
        run_dir, data, *RECIPE, *keys, f"data.download_dir={folder / 'downloads'}"
    )
    server.requests.clear()
    environment = os.environ | server.env | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, ROOT / "train_net.py", *arguments], env=environment, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    lines = runs.json_lines(run_dir / "metrics.jsonl")[WARM_UP:]
    seconds = [line["step_s"] for line in lines]
    wait = statistics.fmean([line["data_wait"] for line in lines], seconds)
    return Cost(100 * wait, 1000 * statistics.fmean(seconds), len(server.requests)), runs.losses(run_dir)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--latency-ms", type=float, default=20, help="before each answer of the server")
    parser.add_argument("--workers", type=int, default=1, help="loader workers")
    options = parser.parse_args()

    server, costs, losses = Server(), defaultdict(list), set()
    os.environ.update(server.env)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        clips = runs.write_clips(folder / "clips", BATCH * options.steps, frames=16, size=(128, 128))
        url = server.bucket(clips)
        server.fault = lambda *_: time.sleep(options.latency_ms / 1000)
        for _ in range(options.repeats):
            shutil.rmtree(folder / "downloads", ignore_errors=True)
            for case, data in (("local files", clips), ("S3, cold", url), ("S3, warm", url)):
                cost, found = train(folder, data, server, options)
                costs[case].append(cost)
                losses.add(tuple(found))

    print("data         data_wait %  (lowest, highest)  update ms  requests")
    medians = {case: Cost(*map(statistics.median, zip(*found, strict=True))) for case, found in costs.items()}
    for case, (wait, update, requests) in medians.items():
        spread = f"({min(costs[case]).wait_percent:.1f}, {max(costs[case]).wait_percent:.1f})"
        print(f"{case:11}  {wait:11.1f}  {spread:>17}  {update:9.0f}  {requests:8.0f}")
    print("All runs have the same losses." if len(losses) == 1 else "The runs' losses differ.")
    points = medians["S3, warm"].wait_percent - medians["local files"].wait_percent
    return int(len(losses) > 1 or points > MAX_POINTS)


if __name__ == "__main__":
    sys.exit(main())
