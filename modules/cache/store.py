"""The store behind `data.cache`: files of checksummed records, which any rank may fill in any order.

An entry is one file: an 8-byte record size, then fixed-size records, each a CRC-32 and a payload.
Record k has its own place, so a clip's frames can be added as training meets them. A hole, or a
record that a kill or a second writer tore, fails its checksum and reads as absent. That is why
nothing here needs a lock.
"""

import errno
import hashlib
import logging
import os
import socket
import time
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from ...utils.errors import RunError, UserError
from ...utils.interfaces.training import Ranks
from ...utils.registry import CACHE

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
HEADER, CHECKSUM, BLOCK = 8, 4, 4096
ATTEMPTS = 5  # at a write whose folders vanish under it
WRITE_SECONDS = 0.05  # in which another process ends the record that it has begun

_AS_WHILE_DELETED = (errno.ENOENT, errno.EEXIST, errno.ESTALE)
_AS_FOR_A_WRONG_FOLDER = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOENT, errno.EEXIST)


@CACHE.register_class("files")
class FileStore:
    """Any process may read. Only the ranks write, each within its share of the limit.

    What cannot be read is absent. The rank then encodes it, and learns of the trouble when it writes.
    """

    def __init__(
        self,
        folder: Path,
        limit: int,
        encoders: Mapping[str, str],
        world: Ranks,
        warn: Callable[[str], None] = log.warning,
    ) -> None:
        self.folder, self.limit = folder, limit
        self.is_full = self.must_keep = False
        self.not_finite: Counter[str] = Counter()
        #: For each frozen encoder, a token that changes whenever its output may.
        self.encoders = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in encoders.items()}
        self._root, self._ranks, self._warn = folder / f"v{FORMAT_VERSION}", world.size, warn
        self._has_failed = self._has_met_damage = False
        # Walking a million entries would take minutes, so each writer keeps a tally of what it added.
        self._tally, self._written = self._root / "usage" / uuid.uuid4().hex, BLOCK
        self._allowance = (limit - self._size_at_start(world)) // world.size

    def size(self) -> int:
        """The bytes that all writers have added. If tallies are damaged or gone, the entries are measured."""
        tallies = {path: _read_tally(path) for path in _listed(self._tally.parent)}
        if tallies and None not in tallies.values():
            return sum(filter(None, tallies.values()))
        folders = (folder for folder in _listed(self._root) if folder != self._tally.parent)
        return sum(on_disk(_size(path)) for folder in folders for path in _listed(folder))

    def has(self, key: str) -> bool:
        return _size(self._path(key)) > 0

    def read(self, key: str, start: int = 0, count: int = 1) -> list[bytes] | None:
        """Records `start` to `start + count`, or None unless all are there."""
        try:
            descriptor = os.open(self._path(key), os.O_RDONLY | os.O_NONBLOCK)
            try:
                records = _read_records(descriptor, key, start, count)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        return None if None in records else [record for record in records if record is not None]

    def write(
        self, key: str, payloads: Sequence[bytes], start: int = 0, is_sound: Callable[[bytes], bool] = bool
    ) -> None:
        """Add records of equal size, from `start` on. Sound ones that are already there stay as they are."""
        if self._has_failed:
            return
        end = HEADER + (start + len(payloads)) * (CHECKSUM + len(payloads[0]))
        growth = max(0, on_disk(end) - on_disk(_size(self._path(key))))
        if growth and not self._reserve(growth):
            return
        for attempt in range(1, ATTEMPTS + 1):
            try:
                if growth:
                    _write_tally(self._tally, self._written)
                self._write_records(key, payloads, start, is_sound)
                return
            except OSError as error:
                if attempt == ATTEMPTS or error.errno not in _AS_WHILE_DELETED:
                    self._give_up(error)
                    return

    def _write_records(
        self, key: str, payloads: Sequence[bytes], start: int, is_sound: Callable[[bytes], bool]
    ) -> None:
        size = CHECKSUM + len(payloads[0])
        with _opened(self._path(key)) as file:
            present = _read_records(file.fileno(), key, start, len(payloads))
            for number in (number for number, old in enumerate(present, start) if old is None):
                self._warn_if_damaged(file.fileno(), key, number, size)
            file.write(size.to_bytes(HEADER, "little"))
            for number, (payload, old) in enumerate(zip(payloads, present, strict=True), start):
                if old is None or not is_sound(old):
                    file.seek(HEADER + number * size)
                    file.write(_checksum(key, number, payload) + payload)

    def _warn_if_damaged(self, descriptor: int, key: str, number: int, size: int) -> None:
        """For a record that reads as absent, and may be a mere hole."""
        if self._has_met_damage or not os.pread(descriptor, size, HEADER + number * size).strip(b"\0"):
            return
        time.sleep(WRITE_SECONDS)  # another rank may be half way through it
        if None in _read_records(descriptor, key, number, 1):
            self._has_met_damage = True
            self._warn(f"The cache in {self.folder} has damaged entries. They are encoded again")

    def _reserve(self, growth: int) -> bool:
        """Count these bytes, unless they would exceed this rank's share of the limit."""
        if self._written > BLOCK and not _size(self._tally):
            if self.must_keep:
                raise RunError(f"data.cache: {self.folder} was deleted while it was being filled")
            log.info("The cache in %s was deleted. What it held is encoded again", self.folder)
            self._written, self._allowance = BLOCK, (self.limit - self.size()) // self._ranks
            self.is_full = False
        if self._written + growth > self._allowance:
            if not self.is_full:
                self._warn("The cache has reached data.cache_limit_gb. What it lacks is encoded each time")
            self.is_full = True
            return False
        self._written += growth
        return True

    def _give_up(self, error: OSError) -> None:
        trouble = f"{self.folder}: {error.strerror or error}"
        if self.must_keep:
            kind = UserError if error.errno in _AS_FOR_A_WRONG_FOLDER else RunError
            raise kind(f"data.cache: cannot write to {trouble}. What was cached so far is kept") from error
        self.is_full = self._has_failed = True
        self._warn(f"Cannot write to the cache in {trouble}. What it lacks is encoded each time")

    def _size_at_start(self, world: Ranks) -> int:
        """One rank of each machine measures, since each may have a folder of its own. A collective."""
        world.on_main(self._mend_tallies)
        places = world.gather((socket.gethostname(), self.folder))
        first = places.index(places[world.rank])
        return world.gather(self.size() if world.rank == first else 0)[first]

    def _mend_tallies(self) -> None:
        """Spare later jobs the measuring. If this fails they measure too, so it is no reason to give up."""
        tallies = {path: _read_tally(path) for path in _listed(self._tally.parent)}
        if (None in tallies.values() or not tallies) and (total := self.size()):
            try:
                _write_tally(self._tally.with_name(uuid.uuid4().hex), BLOCK + total)
                for path in tallies:
                    path.unlink(missing_ok=True)
            except OSError as error:
                log.debug("The cache's tallies cannot be mended: %s", error)

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(_encode(key)).hexdigest()[:40]
        return self._root.joinpath(name[:2], name[2:])


def on_disk(size: int) -> int:
    """What a file of this size counts for: whole blocks, its holes included."""
    return -(-size // BLOCK) * BLOCK


def _size(path: Path) -> int:
    """0 for a file that is gone or out of reach."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _listed(folder: Path) -> list[Path]:
    """Nothing for a folder that is gone or out of reach."""
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _opened(path: Path) -> BinaryIO:
    """To be read and written. It is made if need be, and never cut short."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")


def _read_tally(path: Path) -> int | None:
    try:
        record = path.read_bytes()
    except OSError:
        return None
    is_whole = record[:CHECKSUM] == _checksum("usage", 0, record[CHECKSUM:])
    return int.from_bytes(record[CHECKSUM:], "little") if is_whole else None


def _write_tally(path: Path, total: int) -> None:
    payload = total.to_bytes(8, "little")
    with _opened(path) as file:
        file.write(_checksum("usage", 0, payload) + payload)


def _read_records(descriptor: int, key: str, start: int, count: int) -> list[bytes | None]:
    size = int.from_bytes(os.pread(descriptor, HEADER, 0), "little")
    if not CHECKSUM < size <= os.fstat(descriptor).st_size:
        return [None] * count
    block = os.pread(descriptor, size * count, HEADER + start * size)
    records = [block[offset : offset + size] for offset in range(0, size * count, size)]
    return [
        record[CHECKSUM:] if record[:CHECKSUM] == _checksum(key, number, record[CHECKSUM:]) else None
        for number, record in enumerate(records, start)
    ]


def _checksum(key: str, number: int, payload: bytes) -> bytes:
    return zlib.crc32(payload, zlib.crc32(_encode(f"{key}/{number}"))).to_bytes(CHECKSUM, "little")


def _encode(key: str) -> bytes:
    return key.encode(errors="surrogatepass")
