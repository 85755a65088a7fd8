"""Signals that ask a run to finish its update, save and exit."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from ..utils.storage.waiting import give_up_after, separate_deadline

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
DATA_SECONDS = 10.0  # for which a stopping job still waits for object storage. torchrun kills after 30.

_received: list[int] = []


def stop_requested() -> bool:
    """Whether this process has been asked to stop. The ranks still have to agree on when."""
    return bool(_received)


def _heeded() -> list[signal.Signals]:
    """Under `nohup`, the user has asked for the run to go on without its terminal."""
    return [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]


def _request_stop(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    give_up_after(DATA_SECONDS)


def _on_signal(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt
    _request_stop(number, frame)
    if number == signal.SIGINT:
        with suppress(OSError):  # the same Ctrl-C may have ended a `tee` that was reading this
            os.write(2, b"\nStopping after this update. Press Ctrl-C again to quit without saving.\n")


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Within the block, SIGTERM, SIGUSR1, SIGHUP and the first Ctrl-C set `stop_requested`."""
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread may handle signals
        return
    with separate_deadline():
        before = {number: signal.signal(number, _on_signal) for number in _heeded()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            _received.clear()


@contextmanager
def obeying_supervisor() -> Iterator[None]:
    """In a spawned rank: stop on request, and leave it to the supervisor to count the Ctrl-Cs."""
    with separate_deadline():
        for number in _heeded():
            signal.signal(number, _request_stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield
        ignore_stop_signals()  # the work is saved; a late signal must not look like a failure


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def exit_with_parent(parent: int) -> None:
    """End this process as soon as `parent` is gone, however it died."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="parent watch", daemon=True).start()
