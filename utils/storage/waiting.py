"""Lets a job that is to stop give up on a server of its data. It must save while it still can."""

import mmap
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from ctypes import c_double, sizeof
from typing import TypeVar

from .failures import Unreachable
from .threads import settle

T = TypeVar("T")

SLOW_SECONDS = 2.0  # a quicker request is never given up

_deadline = c_double()  # 0 while there is none


def give_up_after(seconds: float) -> None:
    """Slow requests then fail, here and in the children forked since `separate_deadline`."""
    _deadline.value = _deadline.value or time.monotonic() + seconds


@contextmanager
def separate_deadline() -> Iterator[None]:
    """Within the block, there is none until `give_up_after` sets one."""
    global _deadline
    before, _deadline = _deadline, c_double.from_buffer(mmap.mmap(-1, sizeof(c_double)))
    try:
        yield
    finally:
        _deadline = before


def answer_of(url: str, request: Callable[[], T]) -> T:
    """It runs in a thread that can be left behind, since nothing interrupts a library's own retries."""
    future: Future[T] = Future()
    threading.Thread(target=settle, args=(future, request), name="request", daemon=True).start()
    while not wait([future], SLOW_SECONDS).done:
        if 0 < _deadline.value <= time.monotonic():
            raise Unreachable(f"{url}: no answer yet, and the job was asked to stop")
    return future.result()
