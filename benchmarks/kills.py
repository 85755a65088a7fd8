"""Kills two-rank jobs again and again, and compares each end with an unbroken run's. Prints JSON lines.

    python benchmarks/kills.py [--kills 200] [--seed 0] [--setups NAME ...] [--strategy ddp]

The kills are shared among the setups. Each SIGKILL goes to the launcher, one rank or all processes, at any
moment, in mid-save or in mid-upload. A mirror is on an S3 server (moto) on loopback. Where each
rank has a folder of its own, a kill also takes each folder with it half of the time.
`mid_save` and `mid_upload` count the kills that left a checkpoint unfinished, or unsealed.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import numpy as np
import psutil
import torch
import yaml
from moto.server import ThreadedMotoServer

from cineloom.engine.checkpoint.stored import MANIFEST, UNFINISHED, Checkpoint, list_checkpoints
from cineloom.engine.checkpoint.tensors import read_tensors
from cineloom.engine.mirror.mirror import listed_checkpoints
from cineloom.engine.profiling.speed import MEASURED
from cineloom.utils.media.write import write_video
from cineloom.utils.storage.remote import Remote

TRAIN_NET = Path(__file__).resolve().parents[1] / "train_net.py"
STEPS_PER_KILL, SPARE_STEPS, PATIENCE_SECONDS = 8, 40, 600
FORKS = multiprocessing.get_context("forkserver")
LIBRARIES = [
    "cineloom.tools.commands.train",
    "torch._dynamo",
    "torch.utils.tensorboard",
    "s3fs",
    "moto.server",
]


class Setup(NamedTuple):
    strategy: str
    sequence: int = 1
    has_mirror: bool = False
    machines: int = 1  # one launcher that spawns both ranks, or two that share no folder
    weight: int = 1  # its share of the kills. Spawned ranks import everything, and take longer to start


SETUPS = {
    "plain": Setup("ddp"),
    "sequence": Setup("fsdp", sequence=2, has_mirror=True),
    "machines": Setup("fsdp", has_mirror=True, machines=2, weight=4),
    "sequence_machines": Setup("ddp", sequence=2, has_mirror=True, machines=2, weight=4),
}


def write_recipe(folder: Path, steps: int, setup: Setup) -> Path:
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
            "depth": 1,
            "num_heads": 2,
            "patch_size": [1, 4, 4],
            "dropout": 0.1,
        },
        "diffusion": {"type": "GaussianDiffusion"},
        "optimizer": {"type": "AdamW", "lr": 3e-3},
        "schedule": {"type": "cosine", "warmup_steps": 5},
        "ema": {"decay": 0.9},
        "train": {"steps": steps, "clip_norm": 1},
        "parallel": {"strategy": setup.strategy, "sequence": setup.sequence},
        "checkpoint": {"every": 3, "keep": 2},
        "log": {"every": 1},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


@contextmanager
def s3_bucket() -> Iterator[str]:
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    os.environ.pop("AWS_PROFILE", None)
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "benchmark")
    os.environ |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    fsspec.filesystem("s3").mkdir("kills")
    try:
        yield "s3://kills"
    finally:
        server.stop()


def train_net(arguments: list[str], env: dict[str, str], log: Path) -> None:
    """The command, in a process that was forked after the imports, which would be most of a start's time."""
    os.setsid()
    os.environ.clear()
    os.environ |= env
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    torch.set_num_threads(1)
    sys.argv, tempfile.tempdir = [str(TRAIN_NET), *arguments], None
    runpy.run_path(str(TRAIN_NET), run_name="__main__")


class Job:
    """One start of the command, on as many machines as there are `folders`."""

    def __init__(self, recipe: Path, folders: list[Path], mirror: str | None, *overrides: str) -> None:
        self._log = folders[0].with_suffix(".log")
        env = os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(recipe.parent)}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start would compile the libraries again
        with socket.create_server(("127.0.0.1", 0)) as free:
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        options = [f"parallel.nproc={2 // len(folders)}", f"checkpoint.mirror={mirror or 'null'}"]
        self._log.write_text("")
        self._launchers = []
        for number, folder in enumerate(folders):
            arguments = ["--cfg", str(recipe), f"run_dir={folder}", *options, *overrides]
            own = env | {"RANK": str(number), "WORLD_SIZE": str(len(folders))}
            self._launchers.append(FORKS.Process(target=train_net, args=(arguments, own, self._log)))
            self._launchers[-1].start()

    def _exit_codes(self) -> list[int | None]:
        for launcher in self._launchers:
            launcher.join(PATIENCE_SECONDS)
        codes = [launcher.exitcode for launcher in self._launchers]
        for launcher in self._launchers:
            launcher.kill()
        return codes

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if not all(one.is_alive() for one in self._launchers) or time.monotonic() > deadline:
                for launcher in self._launchers:
                    launcher.kill()
                sys.exit(f"the job ended or stalled before its kill:\n{self._log.read_text()}")
            time.sleep(0.005)

    def processes(self) -> dict[str, psutil.Process]:
        launchers = [psutil.Process(launcher.pid) for launcher in self._launchers]
        family = [child for launcher in launchers for child in launcher.children(recursive=True)]
        ranks = [child for child in launchers[0].children() if "--multiprocessing-fork" in child.cmdline()]
        named = {"launcher": launchers[0]} if len(launchers) == 1 else {}
        named |= {f"rank {number}": rank for number, rank in enumerate(ranks if named else launchers)}
        return named | {f"helper {child.pid}": child for child in family if child not in named.values()}

    def kill(self, target: str, processes: dict[str, psutil.Process]) -> None:
        """Kill `target`, and see every other process end by itself."""
        for launcher in self._launchers if target == "all" else ():
            os.killpg(launcher.pid, signal.SIGKILL)
        if target != "all":
            processes[target].kill()
        if {0, None} & set(self._exit_codes()):
            sys.exit("the job finished before its kill, or outlived it")
        deadline = time.monotonic() + 60
        while left := [name for name, process in processes.items() if is_alive(process)]:
            if time.monotonic() > deadline:
                sys.exit(f"killing {target} left {', '.join(left)} running")
            time.sleep(0.02)

    def finish(self) -> None:
        if set(self._exit_codes()) != {0}:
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


def is_uploading(mirror: str) -> bool:
    listed = listed_checkpoints(Remote(mirror))
    return bool(listed) and MANIFEST not in listed[max(listed)]


def final_state(run_dir: Path) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The bytes of the weights, the EMA and the optimizer's moments, and the counters."""
    checkpoint = Checkpoint(list_checkpoints(run_dir)[0])
    checkpoint.verify()
    tensors = {key: torch.empty_like(like, device="cpu") for key, like in checkpoint.tensors.items()}
    read_tensors(checkpoint.folder, tensors)
    return {key: tensor.numpy().tobytes() for key, tensor in tensors.items()}, checkpoint.info


def kill_once(job: Job, run_dir: Path, mirror: str | None, step: int, rng: random.Random) -> str:
    """Kill the job soon after it passes `step`. Returns what was killed."""
    job.wait_until(lambda: logged_steps(run_dir) >= step)
    processes = job.processes()
    target = rng.choice([name for name in (*processes, "all") if not name.startswith("helper")])
    if (aim := rng.choice(["update", "save", "upload"])) == "upload" and mirror:
        job.wait_until(lambda: is_uploading(mirror))
    else:
        job.wait_until(lambda: aim == "update" or is_saving(run_dir))
        time.sleep(rng.uniform(0, 0.05))
    job.kill(target, processes)
    return target


def survive(
    setup: Setup, kills: int, scratch: Path, mirror: str | None, rng: random.Random
) -> dict[str, Any]:
    steps, started = STEPS_PER_KILL * kills + SPARE_STEPS, time.monotonic()
    recipe, unbroken = write_recipe(scratch, steps, setup), scratch / "unbroken"
    Job(recipe, [unbroken], None, "checkpoint.every=0").finish()
    folders = [scratch / f"killed{number}" for number in range(setup.machines)]
    targets, counts, reached = Counter[str](), Counter[str](), 0
    for number in range(kills):
        # It waits for a line that only this start can have written.
        step = max(STEPS_PER_KILL * number + rng.randint(1, STEPS_PER_KILL), reached + 1)
        targets[kill_once(Job(recipe, folders, mirror), folders[0], mirror, step, rng)] += 1
        reached = logged_steps(folders[0])
        lost = [folder for folder in folders if setup.machines > 1 and rng.random() < 0.5]
        counts["mid_save"] += is_saving(folders[0])
        counts.update(mid_upload=bool(mirror and is_uploading(mirror)), disks_lost=len(lost))
        for folder in lost:
            shutil.rmtree(folder)
        print(f"kill {number + 1} came after step {reached}", file=sys.stderr)
    Job(recipe, folders, mirror).finish()
    ends = folders[:1] if setup.machines == 1 else []
    if mirror:
        ends.append(scratch / "mirror")
        fsspec.filesystem("s3", use_listings_cache=False).get(f"{mirror}/", str(ends[-1]), recursive=True)
    expected = final_state(unbroken), metrics(unbroken)
    return {
        "kills": targets.total(),
        **{name: int(count) for name, count in counts.items()},
        "targets": dict(sorted(targets.items())),
        "identical": all((final_state(end), metrics(end)) == expected for end in ends),
        "each_step_once": [line["step"] for line in metrics(folders[0])] == list(range(1, steps + 1)),
        "steps": steps,
        "seconds": round(time.monotonic() - started),
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], help="in place of each setup's own")
    options = parser.parse_args()
    rng, has_passed = random.Random(options.seed), True
    turns = [name for name in options.setups for _ in range(SETUPS[name].weight)]
    FORKS.set_forkserver_preload(LIBRARIES)
    with s3_bucket() as bucket:
        for name, kills in Counter(islice(cycle(turns), options.kills)).items():
            setup = SETUPS[name]._replace(strategy=options.strategy or SETUPS[name].strategy)
            with tempfile.TemporaryDirectory() as scratch:
                mirror = f"{bucket}/{name}" if setup.has_mirror else None
                result = survive(setup, kills, Path(scratch), mirror, rng)
            print(json.dumps({"setup": name, "strategy": setup.strategy} | result), flush=True)
            has_passed &= result["identical"] and result["each_step_once"]
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
