"""Threads that wait for a server. They are daemons, since a retry may outlast the process's wish to end."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = 8  # botocore keeps ten connections

_Jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]]


def in_background(work: Callable[[], Result], is_awaited: bool = False) -> Future[Result]:
    """Jobs start in order, and must not wait for each other. Awaited ones do not queue behind the rest."""
    future: Future[Result] = Future()
    _jobs(os.getpid(), is_awaited).put((future, work))
    return future


def overlapped(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, with the next few items already under way."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(in_background(partial(work, item), is_awaited=True))
            if len(pending) > 2 * THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@cache
def _jobs(pid: int, is_awaited: bool) -> _Jobs:
    """A forked process has none of its parent's threads, so each process starts its own."""
    jobs = _Jobs()
    for _ in range(THREADS):
        threading.Thread(target=_serve, args=(jobs,), name="download", daemon=True).start()
    return jobs


def _serve(jobs: _Jobs) -> None:
    while True:
        settle(*jobs.get())


def settle(future: Future[Result], work: Callable[[], Result]) -> None:
    """Give `future` what `work` returns or raises, unless it was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def fork_safe_lock() -> threading.Lock:
    """A lock that a fork waits for, so that the child finds what it guards whole. Hold it only briefly."""
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
