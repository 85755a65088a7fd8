"""The one rule for failures: a run whose weights are sound saves before it stops.

A checkpoint needs every rank. So the ranks check in before each update and each save, on a channel of their
own, and one that has failed says so there. They cannot hear it only if it has left them waiting in another
collective.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from ..checkpoint.side import Side
from ..distributed.world import World
from ..launch.failure import reason_of

log = logging.getLogger(__name__)

LEAST_WAIT = 3.0  # seconds, for ranks that may be unable to come

Action = Callable[[], object]


class _FailedElsewhere(Exception):
    pass


class Rescue:
    def __init__(self, world: World) -> None:
        self.has_failed = False  # on any rank
        self._group = Side(world).group
        self._owed = deque[Action]()  # what is left of a step
        self._is_sound, self._others_may_wait = True, False
        self._checked_in, self._longest_gap = time.monotonic(), 0.0

    @contextmanager
    def guarding(self, save: Action) -> Iterator[None]:
        """If the block fails on any rank, all `save`. It then ends quietly on those that did not fail."""
        try:
            yield
        except _FailedElsewhere:
            self.has_failed = True
            self._try(save, None)
        except Exception as error:
            self.has_failed = True
            self._try(save, error)
            raise

    def check_in(self) -> None:
        """A collective, which leaves the guarded block if a rank has failed."""
        self._is_sound = False  # should this fail, a rank is gone
        has_failed = self._any(False)
        self._is_sound, now = True, time.monotonic()
        self._checked_in, self._longest_gap = now, max(self._longest_gap, now - self._checked_in)
        if has_failed:
            raise _FailedElsewhere

    @contextmanager
    def in_company(self) -> Iterator[None]:
        """A block with collectives, in which a failure may strand the others. It ends with a sound state."""
        self._others_may_wait = True
        yield
        self._is_sound, self._others_may_wait = True, False

    def unsound(self) -> None:
        """From here to the end of `in_company`, the state is not one that a run can continue from."""
        self._is_sound = False

    def complete(self, actions: Iterable[Action] = ()) -> None:
        """Run these in order. After a failure of one, the rest still run before the run is saved."""
        self._owed.extend(actions)
        with self.in_company():
            while self._owed:
                self._owed.popleft()()

    def agree(self, is_true: bool) -> bool:
        """Whether it is true on every rank. A collective."""
        return not self._any(not is_true)

    def _try(self, save: Action, error: Exception | None) -> None:
        if not self._is_sound:
            return
        try:
            if error:
                self._any(True)
            self.persist(())
            save()
        except Exception as second:
            if second is not error:
                log.warning("The run could not be saved before it stopped: %s", reason_of(second))

    def persist(self, actions: Iterable[Action]) -> None:
        """`complete`, in a run that has failed already, and so goes on past further failures."""
        self._owed.extend(actions)
        while True:
            try:
                self.complete()
            except Exception as error:
                log.warning("Before the run was saved, this failed too: %s", reason_of(error))
                self._any(True)
            else:
                if not self._any(False):
                    return

    def _any(self, flag: bool) -> bool:
        if self._group is None:
            return flag
        options, flags = dist.AllreduceOptions(), torch.tensor([flag], dtype=torch.uint8, device="cpu")
        options.reduceOp = dist.ReduceOp.MAX
        if self._others_may_wait:
            options.timeout = timedelta(seconds=max(LEAST_WAIT, 2 * self._longest_gap))
        self._group.allreduce([flags], options).wait()
        self._others_may_wait = False
        return bool(flags)
