"""Finds the one error that ended a job, among the broken connections that follow it."""

import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist

from ...utils.errors import RunError, UserError
from ..distributed.world import World

GRACE_SECONDS = 5.0


class Unresponsive(RunError):
    """Some ranks neither took part in a collective nor reported an error."""

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


def find_cause(error: Exception, store: dist.Store, world: World) -> Exception:
    """What this rank should raise. The rank with the first error returns at once, and the others later."""
    try:
        cause = _roll_call(error, store, world) if _is_lost_contact(error) else error
        lead = "" if isinstance(cause, UserError | RunError) else f"{type(cause).__name__}: "
        claim = f"{world.rank}|{isinstance(cause, UserError)}|{lead}{cause}"
        claim = claim.encode(errors="backslashreplace").decode()  # a file's name may not be UTF-8
        first = store.compare_set("cause", "", claim).decode()
    except dist.DistError:
        if not _is_lost_contact(error):
            return error
        return Unresponsive(f"rank {world.rank} lost contact with the machine of rank 0: {_reason(error)}")
    if first == claim:
        if lead:
            cause.add_note(f"Raised on rank {world.rank}.")
        return cause
    time.sleep(GRACE_SECONDS)  # so that the first error is also the first one shown
    return _claimed(first)


@contextmanager
def leaving_with_the_others(store: dist.Store, world: World) -> Iterator[None]:
    """End this process if the job has failed elsewhere and the block goes on regardless.

    A stuck rank would otherwise stay for ever, and one that waits inside NCCL until its timeout.
    """
    done, watched = threading.Event(), threading.get_ident()

    def watch() -> None:
        try:
            while not store.check(["cause"]):
                if done.wait(GRACE_SECONDS / 5):
                    return
            cause = str(_claimed(store.get("cause").decode()))
        except dist.DistError:
            cause = "the machine of rank 0 has left the job"
        if not done.wait(2 * GRACE_SECONDS):
            stack = "".join(traceback.format_stack(sys._current_frames()[watched]))
            os.write(2, f"error: {cause}\nRank {world.rank} was here:\n{stack}".encode(errors="replace"))
            os._exit(1)

    thread = threading.Thread(target=watch, name="failure watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(GRACE_SECONDS)


def _claimed(claim: str) -> Exception:
    rank, is_mistake, message = claim.split("|", 2)
    return UserError(message) if is_mistake == "True" else RunError(f"rank {rank} reported: {message}")


def _roll_call(error: Exception, store: dist.Store, world: World) -> Exception:
    store.set(f"waiting/{world.rank}", "")
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline and not store.check(["cause"]):
        time.sleep(0.05)
    absent = [rank for rank in range(world.size) if not store.check([f"waiting/{rank}"])]
    if not absent:
        return RunError(f"the ranks cannot reach each other: {_reason(error)}")
    return Unresponsive(
        f"{name_ranks(absent)} died or got stuck. Rank {world.rank} saw: {_reason(error)}", absent
    )


def _is_lost_contact(error: Exception) -> bool:
    # gloo raises plain RuntimeErrors, which only their source location tells apart.
    from_gloo = type(error) is RuntimeError and re.search(r"gloo/|Gloo|pair closure", str(error))
    return isinstance(error, dist.DistError) or bool(from_gloo)


def _reason(error: Exception) -> str:
    return re.sub(r"\[\S+:\d+\] ", "", str(error).partition("\n")[0]).split(". This is typically")[0]
