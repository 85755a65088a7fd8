"""Messages and progress bars on standard error, and the run folder's `log.txt`."""

import errno
import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO, cast

from tqdm import tqdm

from .progress import note_progress

if TYPE_CHECKING:
    _Tqdm = tqdm[Any]
else:
    _Tqdm = tqdm

FROM_ANY_RANK = "from_any_rank"  # in a message's `extra`, it is shown although its rank does not speak

_root = logging.getLogger("cineloom")


class _Console(logging.Handler):
    """Prints above the progress bar, and keeps what came before the run had a log file."""

    def __init__(self, level: int) -> None:
        super().__init__()
        self.lowest = level
        self.backlog: list[logging.LogRecord] | None = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < self.lowest and not vars(record).get(FROM_ANY_RANK):
            return
        if self.backlog is not None:
            self.backlog.append(record)
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(label + record.getMessage(), file=sys.stderr)


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> NoReturn:
        raise  # a full disk ends the run; the base class would print a traceback and go on


class _Bar(_Tqdm):
    def update(self, n: float = 1) -> bool | None:
        note_progress()  # also on the ranks that show no bar
        return super().update(n)


class _Outliving:
    """A standard stream that leads to the null device from the moment that its reader is gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._unless_gone():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._unless_gone():
            self._stream.flush()

    @contextmanager
    def _unless_gone(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE, errno.ECONNRESET):
                raise
            with Path(os.devnull).open("wb") as null:
                os.dup2(null.fileno(), self._stream.fileno())


@contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Within the block, printing does not fail once the terminal or the pipe has been closed."""
    out, err = (cast(TextIO, _Outliving(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()


def _console() -> _Console | None:
    return next((handler for handler in _root.handlers if isinstance(handler, _Console)), None)


@contextmanager
def console_logging(speak: bool = True) -> Iterator[None]:
    """Show the package's messages. Ranks that would only repeat rank 0 pass `speak=False`."""
    level = logging.INFO if speak else logging.ERROR
    if console := _console():
        console.lowest = level
        yield
        return
    handler, before = _Console(level), (_root.level, _root.propagate)
    _root.addHandler(handler)
    _root.setLevel(logging.DEBUG)
    _root.propagate = False
    try:
        yield
    finally:
        _root.removeHandler(handler)
        _root.setLevel(before[0])
        _root.propagate = before[1]


@contextmanager
def file_logging(path: Path) -> Iterator[None]:
    """Append all messages to `path`, with the ones shown so far."""
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    if console := _console():
        for record in console.backlog or ():
            handler.handle(record)
        console.backlog = None
    _root.addHandler(handler)
    try:
        yield
    finally:
        _root.removeHandler(handler)
        handler.close()


def progress_bar(label: str, total: int, unit: str, *, initial: int = 0, show: bool = True) -> "tqdm[Any]":
    """A bar with an ETA. Redirected to a file, it is redrawn twice a minute."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return _Bar(
        desc=label,
        total=total,
        unit=unit,
        initial=initial,
        disable=not show,
        mininterval=interval,
        maxinterval=2 * interval,
        smoothing=0.05,
        dynamic_ncols=True,
    )


def print_result(line: str) -> None:
    """Print to standard output. A progress bar is redrawn for it only if both go to the same place."""
    try:
        shared = os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except io.UnsupportedOperation:  # a stream in memory
        shared = False
    if shared:
        tqdm.write(line)
    else:
        print(line, flush=True)


# A bar's monitor thread and its semaphore would outlive forks and kills, for no gain here.
tqdm.monitor_interval = 0
tqdm.set_lock(threading.RLock())
