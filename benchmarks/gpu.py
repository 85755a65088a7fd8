"""Everything that needs a GPU, in one command: the full-size models on random weights, and the GPU tests.

    python benchmarks/gpu.py
    python benchmarks/gpu.py unet dit      # the rows whose names begin so
    python benchmarks/gpu.py --rehearse    # checks this script with tiny models, on the tests' pretend device

It is planned for one GPU with 80 GB, 64 GB of host memory and 16 GB in the temporary folder. It ends within
8 minutes, so the last rows may be skipped. A row that fails says why, and the others go on.
"""

import argparse
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from speed.card import COLUMNS, Reading, peak_rate
from speed.passes_on_gpu import passes
from speed.wan_on_gpu import plain_loop, prepare, trainer

ROOT = Path(__file__).resolve().parents[1]
BUDGET = 450  # seconds, which leaves time to import and to clean up


class Work(NamedTuple):
    run: Callable[[Path, bool], Reading | str]  # given the rows' shared folder, and whether to be tiny
    seconds: float  # after which it is stopped, so that one that hangs leaves time for the others


def gpu_tests(folder: Path, tiny: bool) -> str:
    """Each result is shown as it comes, since time may run out. A rehearsal only collects them."""
    how = ["--collect-only"] if tiny else ["-v", "-n", "8"]
    command = [sys.executable, "-u", "-m", "pytest", "tests/gpu", f"--basetemp={folder / 'tests'}", *how]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as tests:
        summary = "pytest did not start"
        for line in tests.stdout:
            print(line, end="", file=sys.stderr, flush=True)
            summary = line.strip("= \n") or summary
    if tests.returncode:
        raise RuntimeError(summary)
    return summary


#: The most important come first.
ROWS = {
    "wan files": Work(prepare, 150),
    "wan 14B in 16 GB": Work(partial(trainer, "14B", True), 240),
    "wan 14B, diffusers and peft": Work(partial(plain_loop, "14B"), 120),
    "wan 1.3B": Work(partial(trainer, "1.3B", False), 120),
    "wan 1.3B, diffusers and peft": Work(partial(plain_loop, "1.3B"), 60),
    "tests": Work(gpu_tests, 240),
    "wan 14B on the whole card": Work(partial(trainer, "14B", False), 180),
    "unet 1.4B": Work(partial(passes, "t2v_1.4b"), 60),
    "unet 1.4B, diffusers": Work(partial(passes, "t2v_1.4b", peer=True), 60),
    "unet 1.4B, selective checkpointing": Work(partial(passes, "t2v_1.4b", recomputing="selective"), 60),
    "unet 1.4B, full checkpointing": Work(partial(passes, "t2v_1.4b", recomputing="full"), 60),
    "dit 1B": Work(partial(passes, "t2v_dit_1b"), 60),
    "dit 1B, compiled": Work(partial(passes, "t2v_dit_1b", compile=True), 180),
}


def _measure(work: Work, folder: Path, tiny: bool, answer: Connection) -> None:
    os.setsid()
    os.dup2(2, 1)  # the table alone goes to the standard output
    try:
        found = work.run(folder, tiny)
        answer.send(found.cells(peak_rate(tiny)) if isinstance(found, Reading) else [found])
    except Exception as error:
        traceback.print_exc()
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:600].replace("|", "/")
        answer.send([f"**failed**: {cause}"])


def measure_apart(work: Work, folder: Path, tiny: bool, deadline: float) -> list[str]:
    """The row's last cells. A process of its own can be stopped, and frees all its memory."""
    if (limit := min(work.seconds, deadline - time.monotonic())) <= 0:
        return ["skipped: no time is left"]
    context = multiprocessing.get_context("fork" if tiny else "spawn")  # a fork could not use a real card
    answers, answer = context.Pipe(duplex=False)
    (process := context.Process(target=_measure, args=(work, folder, tiny, answer))).start()
    answer.close()
    try:
        if answers.poll(limit):
            return list(answers.recv())
        return [
            f"**failed**: stopped after {limit:.0f} s" if limit == work.seconds else "skipped: time ran out"
        ]
    except EOFError:
        process.join(5)
        return [f"**failed**: its process ended with status {process.exitcode}"]
    finally:
        with suppress(ProcessLookupError):  # or what it started would stay on the device
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def print_table(rows: dict[str, Work], tiny: bool, budget: float = BUDGET) -> bool:
    """Each row as soon as it is measured. Says whether none failed."""
    deadline, is_sound = time.monotonic() + budget, True
    print(f"| Row | {' | '.join(COLUMNS)} | Took |\n{'|---' * (len(COLUMNS) + 2)}|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, work in rows.items():
            started = time.monotonic()
            cells = measure_apart(work, Path(folder), tiny, deadline)
            is_sound &= not cells[-1].startswith("**failed**")
            cells = [name, *[""] * (len(COLUMNS) - len(cells)), *cells, f"{time.monotonic() - started:.0f} s"]
            print(f"| {' | '.join(cells)} |", flush=True)
    return is_sound


def _pretend() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.path.append(str(ROOT / "tests"))
    from support.pretend import card

    torch.set_num_threads(1)  # a fork would lack the others
    torch.compiler.set_stance("force_eager")
    card.install(capacity=10**9)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=f"beginnings of: {'; '.join(ROWS)}")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args(arguments)
    if unknown := [start for start in options.rows if not any(name.startswith(start) for name in ROWS)]:
        parser.error(f"no row begins with '{unknown[0]}'")
    wanted = (*options.rows, *["wan files"] * any(start.startswith("w") for start in options.rows)) or ""
    os.environ["HF_HUB_OFFLINE"] = "1"  # importing bitsandbytes asks the hub, which may be out of reach
    if options.rehearse:
        _pretend()
    elif not torch.cuda.is_available():
        parser.error("there is no CUDA device; --rehearse checks the script without one")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n", flush=True)
    rows = {name: work for name, work in ROWS.items() if name.startswith(wanted)}
    return 0 if print_table(rows, options.rehearse) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
