"""Moves several files at once."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from .remote import Remote
from .threads import THREADS, settle


def each(action: Callable[[str], object], names: Iterable[str]) -> None:
    """It has threads of its own, so that no clip waits behind a checkpoint."""
    pending = deque((Future[object](), name) for name in names)
    futures = [future for future, _ in pending]

    def serve() -> None:
        with suppress(IndexError):  # none is left
            while True:
                future, name = pending.popleft()
                settle(future, partial(action, name))

    for _ in futures[:THREADS]:
        threading.Thread(target=serve, name="transfer", daemon=True).start()
    try:
        for future in futures:
            future.result()
    finally:
        pending.clear()


def download_each(remote: Remote, names: Iterable[str], folder: Path) -> None:
    """Copy these files below `remote` to the same places below `folder`."""

    def fetch(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (remote / name).download(folder / name)

    each(fetch, names)
