"""Messages between a `Decoder` and its child process."""

import pickle
import signal
import socket
from typing import Any

OWNER_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
"""Training finishes its update on these, so the child has to outlast them."""


def send(connection: socket.socket, message: object) -> None:
    body = pickle.dumps(message)
    connection.sendall(len(body).to_bytes(4) + body)


def receive(connection: socket.socket) -> Any:
    """The next message. Raises `EOFError` if the other side is gone."""
    header = bytearray(4)
    receive_into(connection, memoryview(header))
    body = bytearray(int.from_bytes(header))
    receive_into(connection, memoryview(body))
    return pickle.loads(body)


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    """Fill `buffer` with raw bytes."""
    while buffer:
        count = connection.recv_into(buffer)
        if not count:
            raise EOFError
        buffer = buffer[count:]
