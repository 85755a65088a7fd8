"""Finds the one error that ended a job, among the broken connections that follow it."""

import json
import re
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from ...utils.errors import RunError, UserError
from ..distributed.world import World

GRACE_SECONDS = 5.0

# A rank's answers to a roll call.
BUSY, WAITING, CUT_OFF, TIMED_OUT = "busy", "waiting", "cut off", "timed out"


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
        cause = _roll_call(error, store, world) if _may_be_lost_contact(error) else error
        earlier = claim(cause, store, world)
    except dist.DistError:
        if not _may_be_lost_contact(error):
            return error
        return Unresponsive(f"rank {world.rank} lost contact with the machine of rank 0: {reason_of(error)}")
    if earlier is None:
        if not isinstance(cause, UserError | RunError):
            cause.add_note(f"Raised on rank {world.rank}.")
        return cause
    time.sleep(GRACE_SECONDS)  # so that the first error is also the first one shown
    return earlier


def claim(error: Exception, store: dist.Store, world: World) -> Exception | None:
    """Make `error` the cause of the job's end. If there is one already, return that."""
    lead = "" if isinstance(error, UserError | RunError) else f"{type(error).__name__}: "
    stuck = error.ranks if isinstance(error, Unresponsive) else None
    own = json.dumps([world.rank, f"{lead}{error}", isinstance(error, UserError), stuck])
    return None if store.compare_set("cause", "", own).decode() == own else claimed(store)


def claimed(store: dist.Store) -> Exception | None:
    """The cause of the job's end, once a rank has claimed one."""
    if not store.check(["cause"]):
        return None
    rank, message, is_mistake, stuck = json.loads(store.get("cause"))
    if stuck is not None:
        return Unresponsive(message, stuck)
    return UserError(message) if is_mistake else RunError(f"rank {rank} reported: {message}")


def answer_roll_call(store: dist.Store, world: World, is_waiting: Callable[[], bool]) -> None:
    """For a rank without an error: show that it lives, if another has asked."""
    if store.check(["roll call"]):
        store.set(f"answer/{world.rank}", WAITING if is_waiting() else BUSY)


def _roll_call(error: Exception, store: dist.Store, world: World) -> Exception:
    """Who is to blame for a failed collective: the ranks that are gone or were waited for, or else none."""
    store.set(f"answer/{world.rank}", TIMED_OUT if re.search("(?i)timed? ?out", str(error)) else CUT_OFF)
    store.set("roll call", "")
    keys, deadline = [f"answer/{rank}" for rank in range(world.size)], time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline and not (store.check(["cause"]) or store.check(keys)):
        time.sleep(0.05)
    answers = [store.get(key).decode() if store.check([key]) else None for key in keys]
    guilty = (None, BUSY) if TIMED_OUT in answers else (None,)
    if absent := [rank for rank, answer in enumerate(answers) if answer in guilty]:
        return Unresponsive(
            f"{name_ranks(absent)} died or got stuck. Rank {world.rank} saw: {reason_of(error)}", absent
        )
    if isinstance(error, dist.DistBackendError):
        return error
    return RunError(f"the ranks cannot reach each other: {reason_of(error)}")


def _may_be_lost_contact(error: Exception) -> bool:
    if re.search("out of memory|ncclUnhandledCudaError", str(error)):  # no other rank can cause these
        return False
    # gloo raises plain RuntimeErrors, which only their source location tells apart.
    from_gloo = type(error) is RuntimeError and re.search(r"gloo/|Gloo|pair closure", str(error))
    return isinstance(error, dist.DistError) or bool(from_gloo)


def reason_of(error: Exception) -> str:
    if isinstance(error, dist.DistBackendError):  # NCCL gives the cause in its last lines
        return str(error).strip()
    return re.sub(r"\[\S+:\d+\] ", "", str(error).partition("\n")[0]).split(". This is typically")[0]
