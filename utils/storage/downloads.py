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
import zlib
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
CHECKSUM = 4  # bytes before an entry whose size is not known beforehand
KEPT_SHARE = 0.9  # eviction looks at every entry, so it makes room for many
STALLED_SECONDS = 30.0  # a lock's holder that writes nothing for so long may be suspended


class _NotNow(Exception):
    """The folder works, but cannot take this entry at present."""


@dataclass
class Downloads:
    """It holds at most `limit` bytes, and takes at most half of the free space."""

    folder: Path
    limit: int
    _has_warned: bool = field(default=False, init=False)

    def open(self, key: str, size: int, fill: Fill, private: bool = False) -> io.FileIO:
        """The entry, which stays under the file's `name` for as long as that is open.

        One that the folder cannot take, or a `private` one, becomes a nameless file of this process.
        """
        if not private:
            with self._tolerating_faults():
                return self._shared(key, size, fill)
        return private_copy(key, fill, self.folder)

    def prepare(self, key: str, size: int, fill: Fill) -> None:
        """Have the entry ready, if the folder can take it."""
        with self._tolerating_faults():
            self._shared(key, size, fill).close()

    def remembered(self, key: str, make: Callable[[Callable[[], object]], bytes]) -> bytes:
        """What `make` gives, unless the folder has that. It calls its argument to keep others waiting."""
        made: list[bytes] = []

        def fill(file: BinaryIO) -> None:
            made.append(make(lambda: os.utime(file.fileno())))
            self._reserve(file.fileno(), CHECKSUM + len(made[0]))
            file.write(_checksum(made[0]) + made[0])

        with self._tolerating_faults(), self._shared(key, None, fill) as file:
            checksum, content = file.read(CHECKSUM), file.readall()
            if checksum == _checksum(content):
                return content
            Path(file.name).unlink(missing_ok=True)
        return made[0] if made else make(lambda: None)

    @contextmanager
    def _tolerating_faults(self) -> Iterator[None]:
        try:
            yield
        except _NotNow as error:
            log.debug("A download is not kept: %s", error)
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
        part.truncate(0)  # a killed process may have left it
        if size is not None:
            self._reserve(part.fileno(), size)
        with open(part.fileno(), "wb", closefd=False) as file:
            fill(file)
        os.fsync(part.fileno())
        Path(part.name).replace(path)
        fcntl.flock(part, fcntl.LOCK_SH)
        reader = io.FileIO(str(path))
        fcntl.flock(reader, fcntl.LOCK_SH)
        return reader

    def _reserve(self, part: int, size: int) -> None:
        """Count a new entry in the file `usage`, and evict the least recently used if it does not fit."""
        needed = _on_disk(size)
        with _exclusively(self.folder / "v1" / "usage") as usage:
            counted = usage.readall()
            used = int(counted) if counted.isdigit() else self._evict(self.limit)
            limit = min(self.limit, (used + shutil.disk_usage(self.folder).free) // 2)
            if needed <= limit < used + needed:
                used = self._evict(int(KEPT_SHARE * limit) - needed)
            fits = used + needed <= limit
            os.pwrite(usage.fileno(), b"%020d" % (used + needed * fits), 0)
            if not fits:
                raise _NotNow(f"{size:,} bytes do not fit beside the files in use")
            os.ftruncate(part, size)  # so that the next eviction counts all of it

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


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM)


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
                raise _NotNow(f"the process that holds {file.name} shows no progress") from None
        time.sleep(pause)
        pause = min(1.5 * pause, 0.02)


def _is_at(file: io.FileIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
