"""How much CPU time does a small recipe need to draw what it is asked for, beside the first release's?

    python benchmarks/learning.py                                    # t2v, on two sets and three seeds
    python benchmarks/learning.py --jobs 2                           # two runs at a time, with a core each
    python benchmarks/learning.py --cfg t2v_unet --alone --seeds 1
    python benchmarks/learning.py --data other --alone optimizer.type=AdamW optimizer.lr=3e-3

A run is good once the colour in every frame, the outline and the direction are each right in 97% of its
clips, and stay so at its later checkpoints. Times are those of the `train` command from its start, with the
data, the autoencoder and the previews. Overrides apply to today's recipe only. Beside the first release, it
exits 1 unless each run ends good, in two thirds of the release's CPU time.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from shapes import SETS, Vocabulary, score, write_set

from cineloom import load
from cineloom.engine.checkpoint.stored import checkpoint_folder
from cineloom.engine.run_folder import read_json_lines
from cineloom.utils.config import load_config
from cineloom.utils.cores import usable_cores

GOOD, SHARE_OF_TIME = 0.97, 2 / 3
CHECKPOINTS = 4
FIRST_RELEASE = ("recipes=first_release", "ema.warmup=false")
CLOCK = Path(__file__).resolve().with_name("cpu_clock.py")


class Trial(NamedTuple):
    recipe: str  # "today" or "release"
    data: str
    seed: int


def cineloom(*arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", "cineloom", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )


def judge(run: Path, words: Vocabulary, repeats: int) -> dict[str, float]:
    asked = words.captions() * repeats
    return score(list(load(run).generate([caption for caption, *_ in asked])), asked, words)


def measure(cfg: str, overrides: Sequence[str], run: Path, words: Vocabulary, repeats: int) -> dict[str, Any]:
    """Train in a child of this process, and score its checkpoints from the last until one is not good."""
    clock, every = run.with_suffix(".jsonl"), max(1, load_config(cfg, overrides).train.steps // CHECKPOINTS)
    clocked = [f"imports=[{CLOCK}]", f"hooks=[{{type: cpu_clock, file: {clock}}}]"]
    clocked += [f"checkpoint.every={every}", "checkpoint.keep=0", f"run_dir={run}"]
    started = time.perf_counter()
    cineloom("train", "--cfg", cfg, *overrides, *clocked)
    wall_s, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)

    last, good_after = None, None
    for saved in reversed(list(read_json_lines(clock))):
        shares = judge(checkpoint_folder(run, saved["step"]), words, repeats)
        last = last or shares
        if min(shares.values()) < GOOD:
            break
        good_after = round(saved["cpu_s"])
    times = {"good_after_cpu_s": good_after, "cpu_s": round(used.ru_utime + used.ru_stime)}
    return {name: round(share, 3) for name, share in (last or {}).items()} | times | {"wall_s": round(wall_s)}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cfg", default="t2v")
    parser.add_argument("--data", choices=list(SETS), action="append", help="by default sample and unseen")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=5, help="clips per caption")
    parser.add_argument("--alone", action="store_true", help="leave the first release's recipe out")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, which share the cores evenly")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists; a resumed run's time would mean nothing")
    return options


def main() -> int:
    options = parse_options()
    names, recipes = options.data or ["sample", "unseen"], {"today": options.overrides}
    recipes |= {} if options.alone else {"release": FIRST_RELEASE}
    if options.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = str(max(1, usable_cores() // options.jobs))

    rows = {}
    # A process for each trial, so that the CPU time of its children is that trial's.
    pool = ProcessPoolExecutor(options.jobs, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, pool:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        data = {n: [f"data.path={write_set(folder / n, SETS[n])}"] for n in names if n != "sample"}
        pending = {}
        for trial in itertools.starmap(Trial, itertools.product(recipes, names, range(options.seeds))):
            overrides = [f"seed={trial.seed}", *data.get(trial.data, []), *recipes[trial.recipe]]
            run = folder / "-".join(map(str, trial))
            pending[trial] = pool.submit(
                measure, options.cfg, overrides, run, SETS[trial.data], options.repeats
            )
        for trial, result in pending.items():
            rows[trial] = result.result()
            print(json.dumps(trial._asdict() | rows[trial]), flush=True)
    if options.alone:
        return 0

    today = {trial: row for trial, row in rows.items() if trial.recipe == "today"}
    ratios = [row["cpu_s"] / rows[trial._replace(recipe="release")]["cpu_s"] for trial, row in today.items()]
    print(
        f"Today's recipe takes {np.mean(ratios):.2f} of the release's CPU time, and at most {max(ratios):.2f}"
    )
    return int(max(ratios) > SHARE_OF_TIME or not all(row["good_after_cpu_s"] for row in today.values()))


if __name__ == "__main__":
    sys.exit(main())
