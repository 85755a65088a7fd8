"""A channel among all ranks that is apart from the training's collectives."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from ...utils.errors import RunError, UserError
from ..distributed.world import World

T = TypeVar("T")


class Side:
    """Each thread that talks beside the loop needs its own. Making one is a collective."""

    def __init__(self, world: World) -> None:
        self.rank, self.size = world.rank, world.size
        self.group: Any = dist.new_group(backend="gloo", timeout=world.timeout) if world.size > 1 else None

    def together(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result, or a failure on all. A rank that left early would take the others with it."""
        everyone: list[Any] = [None] * self.size
        own = None
        try:
            everyone[self.rank] = action()
        except Exception as error:
            own, is_plain = error, isinstance(error, OSError | RunError | UserError)
            everyone[self.rank] = error if is_plain else RunError(str(error))  # not all survive pickling
        if self.group is not None:
            dist.all_gather_object(everyone, everyone[self.rank], group=self.group)
        for result in everyone:
            if isinstance(result, Exception):
                raise own or result
        return everyone

    def on(self, rank: int, action: Callable[[], T]) -> T:
        """The same, for what one rank does."""
        results: list[Any] = self.together(action if rank == self.rank else lambda: None)
        result: T = results[rank]
        return result
