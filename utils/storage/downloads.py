"""A bounded folder of downloaded files, which all processes of a machine share.

An entry is written as `NAME.part` under an exclusive `flock`, which keeps others from fetching it too, and
is renamed once it is whole. Readers hold a shared lock, and eviction takes only what nobody holds. A killed
process's locks end with it.
"""

import fcntl
import hashlib
import io
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from ..progress import note_progress
from .private_copies import private_copy

log = logging.getLogger(__name__)

Fill = Callable[[BinaryIO], object]
"""Writes an entry's content into a file. An `OSError` from it counts as a fault of that file's disk."""

LIMIT_GB = 20
BLOCK = 4096  # what a small file takes on the disk
KEPT_SHARE = 0.9  # eviction looks at every entry, so it makes room for many
STALLED_SECONDS = 30.0  # a lock's holder that writes nothing for so long may be suspended


class _Stalled(Exception):
    """Another process holds a lock, and shows no progress."""


@dataclass
class Downloads:
    """It holds at most `limit` bytes besides the files in use, and takes at most half of the free space."""

    folder: Path
    limit: int
    _has_warned: bool = field(default=False, init=False)

    def open(self, key: str, size: int, fill: Fill, private: bool = False) -> io.FileIO:
        """The entry, which stays under the file's `name` for as long as that is open.

        One that the folder cannot take, or a `private` one, becomes a nameless file of this process.
        """
        if not private and size <= self.limit:
            with self._tolerating_faults():
                return self._shared(key, size, fill)
        return private_copy(key, fill, self.folder)

    def prepare(self, key: str, size: int, fill: Fill) -> None:
        """Have the entry ready, if the folder can take it."""
        if size <= self.limit:
            with self._tolerating_faults():
                self._shared(key, size, fill).close()

    def remembered(self, key: str, make: Callable[[Callable[[], object]], bytes]) -> bytes:
        """What `make` gives, unless the folder has that. It calls its argument to keep others waiting."""
        made: list[bytes] = []

        def fill(file: BinaryIO) -> None:
            made.append(make(lambda: os.utime(file.fileno())))
            self._reserve(len(made[0]))
            file.write(made[0])

        with self._tolerating_faults(), self._shared(key, None, fill) as file:
            return file.readall()
        return made[0] if made else make(lambda: None)

    @contextmanager
    def _tolerating_faults(self) -> Iterator[None]:
        try:
            yield
        except _Stalled as error:
            log.debug("Not waiting any longer for %s", error)
        except OSError as error:
            if not self._has_warned:
                cause = error.strerror or error
                log.warning("Downloads are not kept while %s cannot take them: %s", self.folder, cause)
            self._has_warned = True

    def _shared(self, key: str, size: int | None, fill: Fill) -> io.FileIO:
        name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
        path = self.folder / "v1" / name[:2] / name[2:]
        while (file := _open_whole(path, size)) is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with _exclusively(part := path.with_suffix(".part")) as locked:
                if not _is_at(locked, part):  # the process that held it has finished, or given up
                    continue
                try:
                    if not path.exists():
                        return self._write(locked, path, size, fill)
                finally:
                    if _is_at(locked, part):
                        part.unlink()
        return file

    def _write(self, part: io.FileIO, path: Path, size: int | None, fill: Fill) -> io.FileIO:
        if size is not None:
            self._reserve(size)
        part.truncate(size or 0)  # so that an eviction meanwhile counts all of it
        with open(part.fileno(), "wb", closefd=False) as file:
            fill(file)
        os.fsync(part.fileno())
        Path(part.name).replace(path)
        fcntl.flock(part, fcntl.LOCK_SH)
        reader = io.FileIO(str(path))
        fcntl.flock(reader, fcntl.LOCK_SH)
        return reader

    def _reserve(self, size: int) -> None:
        """Count a new entry in the file `usage`, and evict the least recently used if it does not fit."""
        size = _on_disk(size)
        with _exclusively(self.folder / "v1" / "usage") as usage:
            counted = usage.readall()
            used = int(counted) if counted.isdigit() else self._evict(self.limit)
            limit = min(self.limit, (used + shutil.disk_usage(self.folder).free) // 2)
            if used + size > limit:
                used = self._evict(int(KEPT_SHARE * limit) - size)
            os.pwrite(usage.fileno(), b"%020d" % (used + size), 0)

    def _evict(self, room: int) -> int:
        """Remove what killed processes left, then entries until `room` holds the rest. Returns their size."""
        entries = []
        for path in self.folder.glob("v1/??/*"):
            with suppress(FileNotFoundError):  # it has just been renamed
                status = path.stat()
                entries.append((path.suffix != ".part", status.st_mtime_ns, _on_disk(status.st_size), path))
        used = sum(size for _, _, size, _ in entries)
        for is_whole, _, size, path in sorted(entries):
            if is_whole and used <= room:
                break
            used -= size * _remove_unless_held(path)
        return used


def _on_disk(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _open_whole(path: Path, size: int | None) -> io.FileIO | None:
    """The entry, locked for reading and marked as used now."""
    try:
        file = io.FileIO(str(path))
    except FileNotFoundError:
        return None
    try:
        _lock(file, fcntl.LOCK_SH)
        if _is_at(file, path):
            if size in (None, os.fstat(file.fileno()).st_size):
                with suppress(PermissionError):  # it is another user's
                    os.utime(file.fileno())
                return file
            path.unlink(missing_ok=True)
    except BaseException:
        file.close()
        raise
    file.close()
    return None


def _remove_unless_held(path: Path) -> bool:
    try:
        with io.FileIO(path, "r+") as file:  # NFS gives an exclusive lock only to a writer
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_there := _is_at(file, path):
                path.unlink()
            fcntl.flock(file, fcntl.LOCK_UN)
            return is_there
    except (BlockingIOError, FileNotFoundError, PermissionError):
        return False


@contextmanager
def _exclusively(path: Path) -> Iterator[io.FileIO]:
    """The file, which is made if need be."""
    with io.FileIO(
        str(path), "r+", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666)
    ) as file:
        _lock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it to a process that was forked meanwhile


def _lock(file: io.FileIO, kind: int) -> None:
    """Wait for the lock for as long as its holder keeps writing."""
    pause, written, since = 0.001, None, 0.0
    while True:
        try:
            return fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if (now_written := os.fstat(file.fileno()).st_mtime_ns) != written:
                written, since = now_written, time.monotonic()
                note_progress()
            elif time.monotonic() - since > STALLED_SECONDS:
                raise _Stalled(file.name) from None
        time.sleep(pause)
        pause = min(1.5 * pause, 0.02)


def _is_at(file: io.FileIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
