"""The ranks of a group take turns at reading and encoding its micro-batches."""

from collections.abc import Callable, Iterator

import torch

from ....utils.errors import RunError, UserError
from ...data.loader import MicroBatch
from .group import SequenceGroup


def in_turns(
    next_own: Callable[[], MicroBatch], group: SequenceGroup, device: torch.device
) -> Iterator[MicroBatch]:
    """The group's micro-batches without end, of which `next_own` gives this rank's. A collective.

    The ranks prepare one each at the same time. One that fails makes them all raise, when its turn has come.
    """
    while True:
        own: MicroBatch | Exception
        try:
            own = next_own()
        except Exception as error:
            own = error
        for turn in range(group.size):
            sent = group.broadcast(_for_the_others(own), turn, device)
            if isinstance(micro := own if turn == group.rank else sent, Exception):
                raise micro
            yield micro


def _for_the_others(own: MicroBatch | Exception) -> MicroBatch | Exception:
    """Only its reader has a micro-batch's rows, and so counts them. A plugin's error may not unpickle."""
    if isinstance(own, MicroBatch):
        return MicroBatch(own.number, own.bucket, [], own.batch)
    if isinstance(own, UserError):
        return UserError(str(own))
    return RunError(str(own) if isinstance(own, RunError) else f"{type(own).__name__}: {own}")
