"""The store behind `data.cache`: files of checksummed records, which any rank may fill in any order.

An entry is one file: an 8-byte record size, then fixed-size records, each a CRC-32 and a payload.
Record k has its own place, so a clip's frames can be added as training meets them. A hole, or a
record that a kill or a second writer tore, fails its checksum and reads as absent. That is why
nothing here needs a lock.
"""

import hashlib
import logging
import os
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ...utils.files import make_folder
from ...utils.interfaces.training import Ranks
from ...utils.registry import CACHE

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
HEADER, CHECKSUM, BLOCK = 8, 4, 4096


@CACHE.register_class("files")
class FileStore:
    """Any process may read. Only the ranks write, each within its share of the limit."""

    def __init__(self, folder: Path, limit: int, encoders: Mapping[str, str], world: Ranks) -> None:
        self.folder, self.limit = folder, limit
        self.is_full = False
        self.not_finite: Counter[str] = Counter()
        #: For each frozen encoder, a token that changes whenever its output may.
        self.encoders = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in encoders.items()}
        self._root = folder / f"v{FORMAT_VERSION}"
        # Walking a million entries would take minutes, so each writer keeps a tally of what it added.
        self._tally, self._written = self._root / "usage" / uuid.uuid4().hex, BLOCK
        make_folder(self._tally.parent, "data.cache")
        self._allowance = (limit - world.on_main(self.size)) // world.size

    def size(self) -> int:
        """The bytes that all writers have added. After damage to a tally, the entries are measured anew."""
        tallies = {path: _read_tally(path) for path in self._tally.parent.iterdir()}
        if None not in tallies.values():
            return sum(filter(None, tallies.values()))
        total = BLOCK + sum(on_disk(path.stat().st_size) for path in self._root.glob("??/*"))
        _write_tally(self._tally.with_name(uuid.uuid4().hex), total)
        for path in tallies:
            path.unlink(missing_ok=True)
        return total

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def read(self, key: str, start: int = 0, count: int = 1) -> list[bytes] | None:
        """Records `start` to `start + count`, or None unless all are there."""
        try:
            descriptor = os.open(self._path(key), os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            records = _read_records(descriptor, key, start, count)
        finally:
            os.close(descriptor)
        return None if None in records else [record for record in records if record is not None]

    def write(
        self, key: str, payloads: Sequence[bytes], start: int = 0, is_sound: Callable[[bytes], bool] = bool
    ) -> None:
        """Add records of equal size, from `start` on. Sound ones that are already there stay as they are."""
        path, size = self._path(key), CHECKSUM + len(payloads[0])
        before = path.stat().st_size if path.exists() else 0
        growth = max(0, on_disk(HEADER + (start + len(payloads)) * size) - on_disk(before))
        if growth and self._written + growth > self._allowance:
            if not self.is_full:
                log.warning("The cache has reached data.cache_limit_gb. What it lacks is encoded each time")
            self.is_full = True
            return
        if growth:
            self._written += growth
            _write_tally(self._tally, self._written)
        path.parent.mkdir(exist_ok=True)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            present = _read_records(file.fileno(), key, start, len(payloads))
            file.write(size.to_bytes(HEADER, "little"))
            for number, (payload, old) in enumerate(zip(payloads, present, strict=True), start):
                if old is None or not is_sound(old):
                    file.seek(HEADER + number * size)
                    file.write(_checksum(key, number, payload) + payload)

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(_encode(key)).hexdigest()[:40]
        return self._root.joinpath(name[:2], name[2:])


def on_disk(size: int) -> int:
    """What a file of this size counts for: whole blocks, its holes included."""
    return -(-size // BLOCK) * BLOCK


def _read_tally(path: Path) -> int | None:
    record = path.read_bytes()
    is_whole = record[:CHECKSUM] == _checksum("usage", 0, record[CHECKSUM:])
    return int.from_bytes(record[CHECKSUM:], "little") if is_whole else None


def _write_tally(path: Path, total: int) -> None:
    payload = total.to_bytes(8, "little")
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:  # it is never cut short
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
