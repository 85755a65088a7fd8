"""Spawns this machine's ranks, passes signals on, and ends them all when one fails."""

import faulthandler
import gc
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Sequence
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

import torch
import torch.multiprocessing as mp

from ...utils.config import Config
from ...utils.errors import RunError, UserError
from ...utils.logs import outliving_the_terminal
from ..signals import STOP_SIGNALS, exit_with_parent, obeying_supervisor, stop_requested
from .failure import GRACE_SECONDS, Unresponsive
from .rank import Job, Placement, run_rank


def supervise(job: Job, cfg: Config, placements: Sequence[Placement]) -> None:
    """Run one process per placement until all have finished. Raises the first error among them."""
    with tempfile.TemporaryDirectory(prefix="cineloom-") as scratch:
        if len(placements) == placements[0].size:
            placements = [placement._replace(store_file=f"{scratch}/store") for placement in placements]
        # Children inherit the mask, so a signal during their imports waits for their handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            multiprocessing.resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # starting the tracker unblocks some
            arguments = (job, cfg, placements, Path(scratch), os.getpid())
            context = mp.spawn(_child, arguments, nprocs=len(placements), join=False)  # type: ignore[attr-defined, no-untyped-call]
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        ranks = {p.rank: process for p, process in zip(placements, context.processes, strict=True)}
        try:
            _watch(ranks, Path(scratch))
        finally:
            for process in ranks.values():
                process.kill()
            for process in ranks.values():
                process.join()


def _watch(ranks: dict[int, BaseProcess], scratch: Path) -> None:
    running, told = dict(ranks), False
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running.values()], timeout=0.1)
        if stop_requested() and not told:
            told = True
            for process in running.values():
                process.terminate()
        ended = {rank: code for rank, process in running.items() if (code := process.exitcode) is not None}
        for rank, code in sorted(ended.items(), key=lambda item: item[1]):  # deaths by signal come first
            if code != 0:
                raise _failure(rank, code, ranks, scratch)
            del running[rank]


def _failure(rank: int, code: int, ranks: dict[int, BaseProcess], scratch: Path) -> Exception:
    report = scratch / f"error{rank}"
    if code < 0:
        hint = " (the system does that when memory runs out)" if code == -signal.SIGKILL else ""
        crash = _stack(rank, scratch)
        if code == -signal.SIGABRT:  # NCCL may end a rank for the fault of another
            crash += _live_stacks(list(ranks), ranks, scratch)
        return RunError(f"rank {rank} was killed by {signal.Signals(-code).name}{hint}{crash}")
    if not report.exists():
        return RunError(f"rank {rank} exited with status {code}")
    error: Exception = pickle.loads(report.read_bytes())
    if not isinstance(error, Unresponsive):
        return error
    return RunError(str(error) + _live_stacks(error.ranks, ranks, scratch))


def _live_stacks(wanted: Sequence[int], ranks: dict[int, BaseProcess], scratch: Path) -> str:
    untold = [rank for rank in wanted if rank in ranks and not _stack(rank, scratch)]
    alive = [rank for rank in untold if ranks[rank].is_alive()]
    for rank in alive:
        os.kill(ranks[rank].pid or 0, signal.SIGUSR2)
    deadline = time.monotonic() + GRACE_SECONDS
    while not all(_stack(rank, scratch) for rank in alive) and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.2)  # a stack is written a line at a time
    return "".join(_stack(rank, scratch) for rank in wanted)


def _stack(rank: int, scratch: Path) -> str:
    path = scratch / f"stack{rank}"
    text = path.read_text().strip() if path.exists() else ""
    return f"\nRank {rank} was here:\n{text}" if text else ""


def _child(
    index: int, job: Job, cfg: Config, placements: Sequence[Placement], scratch: Path, parent: int
) -> None:
    placement = placements[index]
    exit_with_parent(parent)
    gc.freeze()  # what has been imported stays, and walking it would slow the exit
    stack = (scratch / f"stack{placement.rank}").open("w")
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR2, stack, all_threads=False)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // placement.local_size))
    try:
        with obeying_supervisor(), outliving_the_terminal():
            run_rank(job, cfg, placement, partial(_leave, scratch))
    except Exception as error:
        if not isinstance(error, UserError | RunError):  # a traceback does not survive pickling
            error = RunError(f"rank {placement.rank} failed:\n{traceback.format_exc().strip()}")
        _leave(scratch, error, placement.rank)


def _leave(scratch: Path, error: Exception, rank: int, stack: str = "") -> NoReturn:
    try:
        if stack and not _stack(rank, scratch):
            (scratch / f"stack{rank}").write_text(stack, errors="backslashreplace")
        (scratch / f"error{rank}").write_bytes(pickle.dumps(error))
    finally:
        os._exit(1)  # an orderly exit would wait for collectives that never finish
