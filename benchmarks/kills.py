"""Kills a two-rank job again and again, and compares its end with an unbroken run's. Prints one JSON line.

    python benchmarks/kills.py [--kills 50] [--seed 0] [--strategy ddp]

Each SIGKILL goes to the launcher, one rank or the whole process group. Half are aimed at a checkpoint
that is being written; `mid_save` counts those that left one unfinished. It needs psutil.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import yaml

from cineloom.engine.checkpoint.stored import UNFINISHED, Checkpoint, list_checkpoints
from cineloom.engine.checkpoint.tensors import read_tensors
from cineloom.engine.profiling.speed import MEASURED
from cineloom.utils.media.write import write_video

TRAIN_NET = Path(__file__).resolve().parents[1] / "train_net.py"
STEPS_PER_KILL, SPARE_STEPS, PATIENCE_SECONDS = 6, 30, 600


def write_recipe(folder: Path, steps: int, strategy: str) -> Path:
    """A tiny video transformer, with image and video slots, dropout, an EMA and a schedule."""
    rng, clips = np.random.default_rng(0), folder / "clips"
    clips.mkdir()
    for number in range(12):
        write_video(clips / f"{number}.mp4", rng.integers(0, 256, (8, 16, 16, 3), np.uint8), 8)
        (clips / f"{number}.txt").write_text(f"clip number {number}")
    slots = {"frame_lens": [1, 4], "sample_fps": [8, 8], "batch_sizes": 2}
    recipe = {
        "device": "cpu",
        "data": {"path": str(clips), "resolution": [16, 16], "num_workers": 0, "cache": "auto", **slots},
        "embedder": {"type": "HashEmbedder", "dim": 16, "max_words": 4},
        "model": {
            "type": "VideoDiT",
            "dim": 24,
            "depth": 2,
            "num_heads": 2,
            "patch_size": [1, 4, 4],
            "dropout": 0.1,
        },
        "diffusion": {"type": "GaussianDiffusion"},
        "optimizer": {"type": "AdamW", "lr": 3e-3},
        "schedule": {"type": "cosine", "warmup_steps": 5},
        "ema": {"decay": 0.9},
        "train": {"steps": steps, "clip_norm": 1},
        "parallel": {"nproc": 2, "strategy": strategy},
        "checkpoint": {"every": 3, "keep": 2},
        "log": {"every": 1},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


class Job:
    """One start of the command."""

    def __init__(self, recipe: Path, run_dir: Path) -> None:
        self._log = run_dir.with_suffix(".log")
        with self._log.open("w") as log:
            self._launcher = subprocess.Popen(
                [sys.executable, TRAIN_NET, "--cfg", recipe, f"run_dir={run_dir}"],
                env=os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(recipe.parent)},
                stderr=log,
                start_new_session=True,
            )

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self._launcher.poll() is not None or time.monotonic() > deadline:
                self._launcher.kill()
                sys.exit(f"the job ended or stalled before its kill:\n{self._log.read_text()}")
            time.sleep(0.005)

    def processes(self) -> dict[str, psutil.Process]:
        launcher = psutil.Process(self._launcher.pid)
        ranks = [child for child in launcher.children() if "--multiprocessing-fork" in child.cmdline()]
        others = {f"helper {p.pid}": p for p in launcher.children(recursive=True) if p not in ranks}
        return {"launcher": launcher, "rank 0": ranks[0], "rank 1": ranks[1], **others}

    def kill(self, target: str, processes: dict[str, psutil.Process]) -> None:
        """Kill `target`, and see every other process end by itself."""
        if target == "group":
            os.killpg(self._launcher.pid, signal.SIGKILL)
        else:
            processes[target].kill()
        if self._launcher.wait(PATIENCE_SECONDS) == 0:
            sys.exit("the job finished before its kill")
        deadline = time.monotonic() + 60
        while left := [name for name, process in processes.items() if is_alive(process)]:
            if time.monotonic() > deadline:
                sys.exit(f"killing the {target} left {', '.join(left)} running")
            time.sleep(0.02)

    def finish(self) -> None:
        if self._launcher.wait(PATIENCE_SECONDS):
            sys.exit(f"the job failed:\n{self._log.read_text()}")


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def metrics(run_dir: Path) -> list[dict[str, Any]]:
    """The whole lines of `metrics.jsonl`, without the timing."""
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) | dict.fromkeys(MEASURED) for line in lines]


def logged_steps(run_dir: Path) -> int:
    path = run_dir / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def is_saving(run_dir: Path) -> bool:
    """An unfinished folder of an older step is one that is being pruned, and does not count."""
    newest = max((folder.name for folder in list_checkpoints(run_dir)), default="")
    return any(path.name > UNFINISHED + newest for path in run_dir.glob(f"checkpoints/{UNFINISHED}*"))


def final_state(run_dir: Path) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The bytes of the weights, the EMA and the optimizer's moments, and the counters."""
    checkpoint = Checkpoint(list_checkpoints(run_dir)[0])
    checkpoint.verify()
    tensors = {key: torch.empty_like(like, device="cpu") for key, like in checkpoint.tensors.items()}
    read_tensors(checkpoint.folder, tensors)
    return {key: tensor.numpy().tobytes() for key, tensor in tensors.items()}, checkpoint.info


def kill_once(recipe: Path, run_dir: Path, step: int, rng: random.Random) -> str:
    """Start the job, and kill it soon after it passes `step`. Returns what was killed."""
    step = max(step, logged_steps(run_dir) + 1)  # a line that only this start can have written
    job = Job(recipe, run_dir)
    job.wait_until(lambda: logged_steps(run_dir) >= step)
    processes, target = job.processes(), rng.choice(["launcher", "rank 0", "rank 1", "group"])
    if rng.random() < 0.5:
        job.wait_until(lambda: is_saving(run_dir))
    time.sleep(rng.uniform(0, 0.05))
    job.kill(target, processes)
    return target


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    options = parser.parse_args()
    rng, started = random.Random(options.seed), time.monotonic()
    steps = STEPS_PER_KILL * options.kills + SPARE_STEPS

    with tempfile.TemporaryDirectory() as scratch:
        recipe = write_recipe(Path(scratch), steps, options.strategy)
        unbroken, killed = Path(scratch, "unbroken"), Path(scratch, "killed")
        Job(recipe, unbroken).finish()
        targets, mid_save = Counter[str](), 0
        for number in range(options.kills):
            step = STEPS_PER_KILL * number + rng.randint(1, STEPS_PER_KILL)
            targets[kill_once(recipe, killed, step, rng)] += 1
            mid_save += is_saving(killed)
            print(f"kill {number + 1} came after step {logged_steps(killed)}", file=sys.stderr)
        Job(recipe, killed).finish()
        checks = {
            "identical": final_state(killed) == final_state(unbroken)
            and metrics(killed) == metrics(unbroken),
            "each_step_once": [line["step"] for line in metrics(killed)] == list(range(1, steps + 1)),
        }
    counts = {"kills": targets.total(), "mid_save": mid_save, "targets": dict(sorted(targets.items()))}
    run = {"strategy": options.strategy, "steps": steps, "seconds": round(time.monotonic() - started)}
    print(json.dumps(counts | checks | run))
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
