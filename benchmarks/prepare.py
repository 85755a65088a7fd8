"""Measures `cineloom prepare` on reels that are stitched from real clips.

    python benchmarks/prepare.py quality CLIPS [--seeds 110 111 112]
    python benchmarks/prepare.py speed CLIPS [--folder DIR]

CLIPS has the folders actions/, formats/ and mixed/ (`video/` of the outside test data). The thresholds were
tuned on seeds below 110. `speed` encodes an hour of 720p, which `--folder` keeps for the next time, and runs
PySceneDetect's command beside ours. Memory is the peak proportional set size (PSS) of all processes.

It exits 1 if a target is missed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from large_listing import tree_megabytes
from reels.hour import write_hour
from reels.scoring import JUNK, Score, score
from reels.stitching import stitch

FORMATS = [((640, 360), 25), ((320, 240), 30), ((480, 270), 24)]


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s | {self.megabytes:,.0f} MB"


def run(*command: object) -> Cost:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started, peak = time.perf_counter(), 0.0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(
            [sys.executable, *map(str, command)], stdout=output, stderr=output, env=variables
        )
        while True:
            try:
                code = process.wait(0.5)
                break
            except psutil.TimeoutExpired:
                peak = max(peak, tree_megabytes(process))
        if code:
            output.seek(0)
            raise subprocess.CalledProcessError(code, process.args, output.read())
    return Cost(time.perf_counter() - started, peak)


def prepare(raw: Path, out: Path, *options: object) -> Cost:
    return run("-m", "cineloom", "prepare", raw, "--out", out, "--captioner", "none", *options)


def quality(clips: Path, folder: Path, seeds: list[int]) -> bool:
    total = Score()
    for seed in seeds:
        reels = stitch(clips, folder / f"raw_{seed}", seed, FORMATS)
        shutil.rmtree(out := folder / f"prepared_{seed}", ignore_errors=True)
        prepare(reels[0].path.parent, out)
        score(reels, out, total)
    print(*total.mistakes, sep="\n")
    for what, count in total.counts.items():
        if not what.endswith(" right"):
            print(f"{what}: {total.counts[f'{what} right']} of {count}")
    junk, lost = total.share(*JUNK), 1 - total.share("good")
    print(f"F1 of the cuts {total.f1:.3f}; dropped: {junk:.1%} of the junk, {lost:.1%} of the good shots")
    return total.f1 >= 0.95 and total.share("cuts not crossed") == 1 and junk >= 0.95 and lost <= 0.05


def speed(clips: Path, folder: Path) -> bool:
    hour, tenth = write_hour(clips, folder)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        prepare(tenth, scratch / "warm-up")
        costs = {
            "prepare, a tenth": prepare(tenth, scratch / "tenth"),
            "prepare, the hour": prepare(hour, scratch / "hour"),
            "the hour again, with another --min-seconds": prepare(hour, scratch / "hour", "--min-seconds", 2),
            "the hour again, with another --cut-threshold": prepare(
                hour, scratch / "hour", "--cut-threshold", 4
            ),
            "scenedetect, the hour": run(
                "-m", "scenedetect", "-i", hour / "hour.mp4", "-o", scratch, "list-scenes"
            ),
        }
        stored = sum(path.stat().st_size for path in (scratch / "hour/.prepare").rglob("*"))
    print(*(f"| {work} | {cost} |" for work, cost in costs.items()), sep="\n")
    print(
        f"The hour is {(hour / 'hour.mp4').stat().st_size / 1e6:.0f} MB, and its traces {stored / 1e6:.0f} MB"
    )
    short, long, *_, peer = costs.values()
    is_linear = long.seconds <= 12 * short.seconds and long.megabytes <= 1.25 * short.megabytes
    return long.seconds <= peer.seconds and is_linear


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["quality", "speed"])
    parser.add_argument("clips", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[110, 111, 112])
    parser.add_argument("--folder", type=Path, help="where the reels go (default: a temporary folder)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        met = (
            quality(options.clips, folder, options.seeds)
            if options.what == "quality"
            else speed(options.clips, folder)
        )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
