"""Does a student match its teacher? Distils the default recipe on other shapes, and reads the clips' pixels.

    python benchmarks/distillation.py --keep DIR                 # trains a teacher first, unless DIR has one
    python benchmarks/distillation.py --keep DIR task.type=lcm

The spread is the deviation of the shape's mean position over the seeds of one caption, in pixels.
It exits 1 if a target is missed.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from learning import cineloom
from shapes import OTHER, centres, score, write_set

from cineloom import load

STEPS, MINUTES, POINTS, SPREAD, SPEEDUP = 2, 15, 0.05, 0.7, 15


def judge(run: Path, seeds: int, **options: Any) -> dict[str, float]:
    asked = OTHER.captions() * seeds
    clips = list(np.asarray(load(run).generate([caption for caption, *_ in asked], seed=0, **options)))
    places = np.array(
        [np.full(2, np.nan) if (found := centres(clip)) is None else found.mean(0) for clip in clips]
    )
    spread = np.sqrt(np.nanmean(np.nanvar(places.reshape(seeds, -1, 2), axis=0, ddof=1)))
    return score(clips, asked, OTHER) | {"spread": float(spread)}


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def denoising_seconds(run: Path, **options: Any) -> float:
    """Of the sampler alone, for one clip of each caption: the best of three."""
    pipeline = load(run)
    sample, totals = pipeline.task.diffusion.sample, []

    def timed(*arguments: Any, **named: Any) -> Any:
        started, latents = time.perf_counter(), sample(*arguments, **named)
        totals[-1] += time.perf_counter() - started
        return latents

    pipeline.task.diffusion.sample = timed
    for _ in range(3):
        totals.append(0.0)
        pipeline.generate([caption for caption, *_ in OTHER.captions()], **options)
    return min(totals)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keep", type=Path, help="a folder for the runs; its teacher is used again")
    parser.add_argument("--seeds", type=int, default=8, help="clips per caption")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        teacher, student, prompts = folder / "teacher", folder / "student", Path(scratch, "prompts.txt")
        if not teacher.exists():
            data = write_set(folder / "data", OTHER)
            cineloom("train", "--cfg", "t2v", f"run_dir={teacher}", f"data.path={data}")
        shutil.rmtree(student, ignore_errors=True)
        settings = f"init_from={teacher}", f"run_dir={student}", *options.overrides
        minutes = seconds(lambda: cineloom("train", "--cfg", "distill", *settings)) / 60

        prompts.write_text("".join(f"{caption}\n" for caption, *_ in OTHER.captions()))
        sides = {"teacher": (teacher, {}), "undistilled": (teacher, {"steps": STEPS})}
        sides["student"] = student, {"steps": STEPS}
        rows = {}
        for name, (run, how) in sides.items():
            flags = ["--prompts", prompts, "--out", Path(scratch, name), *["--steps", STEPS] * bool(how)]
            rows[name] = judge(run, options.seeds, **how) | {
                "denoising_s": denoising_seconds(run, **how),
                "sample_s": seconds(lambda: cineloom("sample", run, *flags)),  # noqa: B023
            }
            print(name, json.dumps({key: round(value, 3) for key, value in rows[name].items()}))
    old, new = rows["teacher"], rows["student"]
    speedup = old["denoising_s"] / new["denoising_s"]
    print(f"Distilled in {minutes:.1f} minutes; the student denoises {speedup:.1f} times as fast")
    is_as_good = all(new[key] >= old[key] - POINTS for key in ("colour", "outline", "direction"))
    return int(
        not (
            is_as_good
            and new["spread"] >= SPREAD * old["spread"]
            and speedup >= SPEEDUP
            and minutes <= MINUTES
        )
    )


if __name__ == "__main__":
    sys.exit(main())
