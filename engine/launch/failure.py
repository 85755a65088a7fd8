"""Finds the one error that ended a job, among the broken connections that follow it."""

import re
import time
from collections.abc import Sequence

import torch.distributed as dist

from ...utils.errors import RunError, UserError
from ..world import World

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
    rank, is_mistake, message = first.split("|", 2)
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
    return re.sub(r"\[\S+:\d+\] ", "", str(error).splitlines()[0]).split(". This is typically")[0]
