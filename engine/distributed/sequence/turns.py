"""The ranks of a group take turns at reading and encoding its micro-batches."""

from collections.abc import Callable, Iterator

import torch

from ...data.loader import MicroBatch
from .group import SequenceGroup


def in_turns(
    next_own: Callable[[], MicroBatch], group: SequenceGroup, device: torch.device
) -> Iterator[MicroBatch]:
    """The group's micro-batches, of which `next_own` gives this rank's. A collective.

    The ranks prepare one each at the same time. One that fails raises when its turn has come, and for the
    others the micro-batches end there.
    """
    while True:
        own: MicroBatch | Exception
        try:
            own = next_own()
        except Exception as error:
            own = error
        # Only its reader has a micro-batch's rows, and so counts them.
        offered = None if isinstance(own, Exception) else MicroBatch(own.number, own.bucket, [], own.batch)
        for turn in range(group.size):
            shared = group.broadcast(offered, turn, device)
            if turn == group.rank:
                if isinstance(own, Exception):
                    raise own
                assert shared is not None
                yield own._replace(batch=shared.batch)
            elif shared is None:
                return
            else:
                yield shared
