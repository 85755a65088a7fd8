"""Ends a job in which a rank is stuck, and lets one go on in which a rank is only slow.

A process group's timeout cannot tell the two apart, so the groups get one that never comes. Instead each
rank has a thread that looks at its work, and puts a pulse on the store. A rank that has waited for
`parallel.timeout` compares the others' pulses with those at the start of its wait.
"""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple, NoReturn, Self

import torch.distributed as dist

from ...utils.errors import RunError
from ...utils.progress import separate_progress
from ..distributed.world import World
from .activity import Activity, sees_collectives
from .failure import GRACE_SECONDS, Unresponsive, answer_roll_call, claim, claimed, name_ranks

LOOKS = 20  # in one timeout. Time is counted in looks, so a job that was suspended as a whole loses none.
POLL_SECONDS = 1.0  # between two questions to the store, at most
NEVER = timedelta(days=21)  # gloo and the store count milliseconds in 32 bits

#: Ends the process, given the job's error, this rank and where it was.
Leave = Callable[[Exception, int, str], NoReturn]


def group_timeout(timeout: timedelta) -> timedelta:
    """What process groups get for a `parallel.timeout`. They enforce it where the watchdog cannot."""
    return NEVER if sees_collectives() else timeout


def print_and_leave(error: Exception, rank: int, stack: str) -> NoReturn:
    is_bystander = isinstance(error, Unresponsive) and rank not in error.ranks
    where = "" if is_bystander else f"Rank {rank} was here:\n{stack}"
    with suppress(OSError):  # the terminal may be gone
        os.write(2, f"error: {error}\n{where}".encode(errors="replace"))
    os._exit(1)


class Pulse(NamedTuple):
    """Counts of a rank's looks. Both stand still if it is stuck, stopped or dead."""

    working: int = 0  # those that found progress
    waiting: int = 0  # those that found none, because it waits for others


class Watchdog:
    """Within its block, the process is ended if the job has failed and the block goes on regardless."""

    def __init__(self, store: dist.Store, world: World, timeout: timedelta, leave: Leave) -> None:
        #: The error that names the stuck ranks, once there is one.
        self.verdict: Unresponsive | None = None
        self._store = store.clone()  # a connection serves one thread at a time, and the rank's may wait long
        self._world, self._seconds, self._leave = world, timeout.total_seconds(), leave
        self._activity, self._pulse = Activity(), Pulse()
        self._seen: deque[list[Pulse]] = deque(maxlen=LOOKS + 1)  # all ranks', during this rank's wait
        self._news: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._done = threading.Event()
        # There are two, because a question to a store whose process is stopped never returns.
        self._threads = [
            threading.Thread(target=target, name="watchdog", daemon=True)
            for target in (self._ask, self._guard)
        ]

    def __enter__(self) -> Self:
        separate_progress()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._news.put(None)
        for thread in self._threads:
            thread.join(GRACE_SECONDS)
        self._activity.stop_listening()

    def _ask(self) -> None:
        """Look at intervals, and pass on the job's error as soon as there is one."""
        interval, looked = self._seconds / LOOKS, time.monotonic()
        try:
            while (cause := claimed(self._store)) is None:
                self._news.put(None)
                if self._done.wait(min(POLL_SECONDS, max(0.0, looked + interval - time.monotonic()))):
                    return
                answer_roll_call(self._store, self._world, self._activity.is_waiting)
                if time.monotonic() >= looked + interval:
                    looked = time.monotonic()
                    if verdict := self._look():
                        claim(verdict, self._store, self._world)
        except dist.DistError:
            cause = RunError("the machine of rank 0 has left the job")
        except Exception as error:  # without its watchdog, a job could hang for weeks
            cause = RunError(f"the watchdog of rank {self._world.rank} failed: {error!r}")
        self._news.put(cause)

    def _look(self) -> Unresponsive | None:
        is_working = self._activity.has_progressed()
        is_waiting = not is_working and self._activity.is_waiting()
        self._pulse = Pulse(self._pulse.working + is_working, self._pulse.waiting + is_waiting)
        self._store.set(f"pulse/{self._world.rank}", " ".join(map(str, self._pulse)))
        if not is_waiting:
            self._seen.clear()
            return None
        self._seen.append(self._pulses())
        return judge(self._seen[0], self._seen[-1], self._seconds) if len(self._seen) > LOOKS else None

    def _pulses(self) -> list[Pulse]:
        store, keys = self._store, [f"pulse/{rank}" for rank in range(self._world.size)]
        if store.check(keys):
            values = store.multi_get(keys)
        else:  # some are still starting, and asking for theirs would wait
            values = [store.get(key) if store.check([key]) else b"" for key in keys]
        return [Pulse(*map(int, value.split())) for value in values]

    def _guard(self) -> None:
        cause, silences = None, 0
        while cause is None and not self._done.is_set():
            try:
                cause, silences = self._news.get(timeout=max(self._seconds, GRACE_SECONDS) / LOOKS), 0
            except queue.Empty:
                if (silences := silences + 1) > LOOKS:
                    cause = Unresponsive("rank 0 died or got stuck: its machine has stopped answering", [0])
        if isinstance(cause, Unresponsive):
            # Ranks stay until all have heard it. The first to go frees the others from where they were.
            self.verdict, stack = cause, self._activity.stack()
            self._done.wait(2 * POLL_SECONDS)
            self._leave(cause, self._world.rank, stack)
        elif cause and not self._done.wait(2 * GRACE_SECONDS):
            self._leave(cause, self._world.rank, self._activity.stack())


def judge(before: list[Pulse], now: list[Pulse], seconds: float) -> Unresponsive | None:
    """What is wrong, if anything, given each rank's pulse at both ends of a wait of `seconds`."""
    span = f"{seconds:g} s (parallel.timeout)"
    if stuck := [rank for rank, pulse in enumerate(now) if pulse == before[rank]]:
        return Unresponsive(f"{name_ranks(stuck)} died or got stuck, with no progress in {span}", stuck)
    if all(pulse.working == before[rank].working for rank, pulse in enumerate(now)):
        return Unresponsive(
            f"all ranks got stuck, and have waited for each other for {span}. "
            "They call different collectives, or the network between them has failed",
            range(len(now)),
        )
    return None
