"""Reads media in a child process, so that a file that hangs or crashes a decoder costs only that file."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from ..errors import RunError, Unreadable, UserError
from .child import OWNER_SIGNALS, receive, receive_into, send
from .picture import Pixels
from .read import digest, probe, read, verify
from .types import Backend, Crop, MediaFile, MediaInfo, check_backend

T = TypeVar("T")

_START_SECONDS = 120.0  # Imports can be slow on a network file system, whatever the timeout for a file.
_LOST = ("missing", "cannot open")  # Of a download, these speak of its folder and not of the object.

# The package is loaded from the owner's own file, so a checkout and an install cannot be mixed up.
_BOOTSTRAP = """
import importlib.util, json, sys
sys.path[:], package, origin, arguments = json.loads(sys.argv[1])
spec = importlib.util.spec_from_file_location(package, origin)
sys.modules[package] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[package])
importlib.import_module(f"{package}.utils.media.child").serve(*arguments)
"""


class Decoder(AbstractContextManager["Decoder"]):
    """`probe`, `verify`, `read`, `digest` or any `call`, run in one child process that starts on first use.

    A call that hangs for `timeout` seconds raises `Unreadable("timed out")`, one that kills the child raises
    `Unreadable("decoder crashed")`, and the next call starts a new child. A copy made by pickling or forking
    has a child of its own.
    """

    def __init__(self, backend: Backend = "av", timeout: float = 60.0) -> None:
        check_backend(backend)
        if not 0 < timeout < math.inf:
            raise UserError(f"The decoder's timeout must be a number of seconds above 0, not {timeout!r}.")
        self.backend, self.timeout = backend, timeout
        self._child: _Child | None = None
        self._lock = threading.Lock()
        _decoders.add(self)

    def __reduce__(self) -> tuple[type[Self], tuple[Backend, float]]:
        return type(self), (self.backend, self.timeout)

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def pid(self) -> int | None:
        """The child's process id, while there is one."""
        return None if self._child is None else self._child.process.pid

    def probe(self, file: MediaFile) -> MediaInfo:
        """Measure a file and check that it is whole. The timeout bounds a lack of progress."""
        return self.call(probe, file)

    def verify(self, file: MediaFile) -> MediaInfo:
        """`probe`, then decode every frame. The timeout bounds a lack of progress."""
        return self.call(verify, file)

    def digest(self, file: MediaFile) -> str:
        """A key for the file's pictures. The timeout bounds a lack of progress."""
        return self.call(digest, file)

    def read(
        self,
        file: MediaFile,
        frames: int,
        fps: float,
        start: float = 0.0,
        size: Sequence[int] | None = None,
        crop: Crop = Crop(),  # noqa: B008 (it is frozen)
    ) -> Pixels:
        """As `read_clip`: uint8 [frames, height, width, 3]. The timeout bounds all of the decoding."""
        sides = None if size is None else tuple(size)
        return self.call(read, file, frames, fps, start, sides, crop, self.backend)

    def close(self) -> None:
        """End the child. A later call starts a new one."""
        child, self._child = self._child, None
        if child is not None:
            child.stop()

    def call(self, function: Callable[..., T], file: MediaFile, *arguments: object) -> T:
        """`function(file, *arguments, progress)` in the child. The timeout bounds the time between two
        calls of `progress()`. The function must be at the top level of a module.

        A remote file is downloaded first, so that no wait for its server counts towards the timeout.
        """
        if not file.is_remote:
            return self._call(function, file, *arguments)
        file = file.connected()
        with file.local_copy() as copy:
            try:
                return self._call(function, copy, *arguments)
            except Unreadable as error:
                if error.kind not in _LOST:
                    raise
        with file.local_copy(private=True) as copy:
            return self._call(function, copy, *arguments)

    def _call(self, function: Callable[..., T], file: MediaFile, *arguments: object) -> T:
        if not os.path.isabs(file.path):  # noqa: PTH117 (the child's working directory may be out of date)
            file = file._replace(path=str(Path(file.path).absolute()))
        with self._lock:
            if self._child is None or self._child.process.poll() is not None:
                self.close()  # A child that died between calls is no file's fault.
                self._child = _Child(self.timeout)
            child = self._child
            try:
                answer: T | Exception = child.ask((function, file, *arguments))
            except TimeoutError:
                self.close()
                raise Unreadable("timed out", f"no progress for {self.timeout:g} s") from None
            except (EOFError, ConnectionError):
                self.close()
                raise Unreadable("decoder crashed", child.ending()) from None
            except BaseException:  # The answer is still on its way, and must not reach the next call.
                self.close()
                raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _disown(self) -> None:
        """After a fork, leave the child to the process that started it."""
        self._lock = threading.Lock()
        child, self._child = self._child, None
        if child is not None:
            child.stop.detach()
            child.connection.close()
            child.process.returncode = 0  # Or `Popen` would warn that it is still running.


class _Child:
    """A running decoder process and the connection to it."""

    def __init__(self, timeout: float) -> None:
        try:
            self.connection, theirs = socket.socketpair()
            with theirs:
                self.process = _launch(theirs.fileno(), timeout)
        except OSError as error:
            raise RunError(f"The decoder process cannot start: {error}") from error
        self.stop = weakref.finalize(self, _stop, self.process, self.connection)
        try:
            self.connection.settimeout(_START_SECONDS)
            receive(self.connection)
        except (EOFError, OSError) as error:
            self.stop()
            cause = f"no answer in {_START_SECONDS:g} s" if isinstance(error, TimeoutError) else self.ending()
            raise RunError(f"The decoder process ({sys.executable}) cannot start: {cause}.") from error
        self.connection.settimeout(timeout)

    def ask(self, request: tuple[object, ...]) -> Any:
        """The result, or the exception that took its place."""
        send(self.connection, request)
        while (message := receive(self.connection)) is None:  # a sign of progress
            pass
        kind, answer = message
        if kind == "pixels":  # their shape, which they follow
            answer = np.empty(answer, np.uint8)
            receive_into(self.connection, answer.data.cast("B"))
        return answer

    def ending(self) -> str:
        code = self.process.returncode
        return f"signal {-code} ({signal.strsignal(-code)})" if code and code < 0 else f"exit status {code}"


def _launch(descriptor: int, timeout: float) -> "subprocess.Popen[bytes]":
    package = __name__.partition(".")[0]
    paths = [str(Path(path).absolute()) for path in sys.path]
    setup = [paths, package, sys.modules[package].__file__, [descriptor, os.getpid(), timeout]]
    # The child inherits the mask, which shields it until it can ignore these signals.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, OWNER_SIGNALS)
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(setup)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[descriptor],
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # Ctrl-Z must not stop it while its alarm runs on.
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _stop(process: "subprocess.Popen[bytes]", connection: socket.socket) -> None:
    process.kill()
    connection.close()
    # A process stuck on a dead mount cannot be reaped yet; `subprocess` collects it later.
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)


def _disown_all() -> None:
    for decoder in _decoders:
        decoder._disown()


_decoders: "weakref.WeakSet[Decoder]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
