"""The process behind a `Decoder`: it answers one request at a time until its owner is gone."""

import math
import os
import select
import signal
import socket
import time
import traceback
from contextlib import suppress
from typing import Any

from ..errors import UserError
from .channel import OWNER_SIGNALS, receive, send
from .read import probe, read, verify
from .types import MediaFile

_GRACE_SECONDS = 2  # A living owner gives up first, and so can tell a hang from a crash.
_WITH_PROGRESS: dict[str, Any] = {"probe": probe, "verify": verify, "digest": MediaFile.digest}


def serve(descriptor: int, owner: int, timeout: float) -> None:
    """Answer the requests that arrive on the socket `descriptor` from the process `owner`."""
    for number in (*OWNER_SIGNALS, signal.SIGTTOU):  # The last would stop it for writing to the terminal.
        signal.signal(number, signal.SIG_IGN)
    # The default action ends the process even while it spins in native code.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with socket.socket(fileno=descriptor) as connection, suppress(EOFError, ConnectionError):
        connection.setblocking(True)
        requests = select.poll()
        requests.register(connection, select.POLLIN)
        send(connection, "ready")
        while os.getppid() == owner:
            if requests.poll(1000):
                _answer(connection, receive(connection), timeout)


def _answer(connection: socket.socket, request: tuple[Any, ...], timeout: float) -> None:
    name, *arguments = request
    patience = math.ceil(timeout) + _GRACE_SECONDS
    reported = time.monotonic()

    def progress() -> None:
        nonlocal reported
        if time.monotonic() - reported > min(1.0, timeout / 8):
            signal.alarm(0)  # Sending blocks while the owner is suspended.
            try:
                send(connection, ("progress", None))
            except ConnectionError:  # The owner is gone, and no exception can pass through FFmpeg.
                os._exit(0)
            signal.alarm(patience)
            reported = time.monotonic()

    signal.alarm(patience)
    try:
        value = read(*arguments) if name == "read" else _WITH_PROGRESS[name](*arguments, progress)
        kind = "pixels" if name == "read" else "value"
    except Exception as error:
        if not isinstance(error, UserError):
            error.add_note(f"In the decoder process, for {arguments[0]}:\n{traceback.format_exc()}")
        kind, value = "error", error.with_traceback(None)
    signal.alarm(0)
    if kind == "pixels":
        send(connection, (kind, value.shape))
        connection.sendall(value.data)
    else:
        send(connection, (kind, value))
