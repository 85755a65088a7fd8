"""Downloads that the shared folder cannot take. They have no name, so that a kill leaves nothing behind."""

import io
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

from cachetools import LRUCache

from ..errors import RunError
from .threads import fork_safe_lock

KEPT = 2  # a clip and its mask are each opened several times in a row

_HAS_PROC = Path("/proc/self/fd").is_dir()  # where a child process can open a file that has no name
_lock = fork_safe_lock()


def private_copy(key: str, fill: Callable[[BinaryIO], object], folder: Path) -> io.FileIO:
    """What `fill` writes. It lies on the disk of `folder`, or else of the temporary files, or in memory."""
    with _lock:
        copy = _recent(os.getpid()).get(key)
    if copy is None:
        copy = _filled(fill, folder)
        with _lock:
            _recent(os.getpid())[key] = copy
    if not _HAS_PROC:
        return io.FileIO(copy.name)
    reader = io.FileIO(_proc_path(copy))
    reader.name = _proc_path(reader)
    return reader


@cache
def _recent(pid: int) -> LRUCache[str, Any]:
    return LRUCache(KEPT)


def _filled(fill: Callable[[BinaryIO], object], folder: Path) -> Any:
    cause = None
    for create in _places(folder):
        try:
            file = create()
            with open(file.fileno(), "wb", closefd=False) as writer:
                fill(writer)
            return file
        except OSError as error:
            file, cause = None, error.strerror or str(error)  # dropping the file frees its space
    raise RunError(f"There is no room for a download in {folder}, nor among the temporary files: {cause}")


def _places(folder: Path) -> Iterator[Callable[[], Any]]:
    temporary = tempfile.TemporaryFile if _HAS_PROC else tempfile.NamedTemporaryFile
    yield partial(temporary, buffering=0, dir=folder)
    yield partial(temporary, buffering=0)
    if _HAS_PROC:
        yield lambda: io.FileIO(os.memfd_create("download"), "r+")


def _proc_path(file: io.FileIO) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"
