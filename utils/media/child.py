"""The process behind a `Decoder`, which answers one request at a time, and the messages between the two."""

import math
import os
import pickle
import select
import signal
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from ..errors import UserError
from ..progress import note_progress

OWNER_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
"""Training finishes its update on these, so the child has to outlast them."""

_GRACE_SECONDS = 2  # A living owner gives up first, and so can tell a hang from a crash.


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
        import_module(".read", __package__)  # Now, so that it does not count towards a file's timeout.
        send(connection, "ready")
        while os.getppid() == owner:
            if requests.poll(1000):
                _answer(connection, timeout, *receive(connection))


def _answer(
    connection: socket.socket, timeout: float, function: Callable[..., object], *arguments: Any
) -> None:
    patience = math.ceil(timeout) + _GRACE_SECONDS
    reported = time.monotonic()

    def progress() -> None:
        nonlocal reported
        if time.monotonic() - reported > min(1.0, timeout / 8):
            signal.alarm(0)  # Sending blocks while the owner is suspended.
            try:
                send(connection, None)
            except ConnectionError:  # The owner is gone, and no exception can pass through FFmpeg.
                os._exit(0)
            signal.alarm(patience)
            reported = time.monotonic()

    signal.alarm(patience)
    try:
        value = function(*arguments, progress)
    except Exception as error:
        if not isinstance(error, UserError):
            error.add_note(f"In the decoder process, for {arguments[0]}:\n{traceback.format_exc()}")
        value = error.with_traceback(None)
    signal.alarm(0)
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.size:
        send(connection, ("pixels", value.shape))
        connection.sendall(np.ascontiguousarray(value).data)
    else:
        send(connection, ("value", value))


def send(connection: socket.socket, message: object) -> None:
    body = pickle.dumps(message)
    connection.sendall(len(body).to_bytes(4) + body)


def receive(connection: socket.socket) -> Any:
    """The next message. Raises `EOFError` if the other side is gone."""
    header = bytearray(4)
    receive_into(connection, memoryview(header))
    body = bytearray(int.from_bytes(header))
    receive_into(connection, memoryview(body))
    note_progress()
    return pickle.loads(body)


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    """Fill `buffer` with raw bytes."""
    while buffer:
        count = connection.recv_into(buffer)
        if not count:
            raise EOFError
        buffer = buffer[count:]
