"""Reads objects through the folder of downloads. A copy is found by its URL, size and version."""

import errno
import hashlib
import io
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, TypeVar

from ..errors import RunError, UserError
from .catalog import Catalog
from .downloads import Downloads, Fill
from .remote import Entry
from .threads import overlapped

log = logging.getLogger(__name__)

T = TypeVar("T")

CHUNK_BYTES = 16 * 2**20  # the most that one request asks for, and that a failure has fetched again
LEAST_READ_AHEAD = 64 * 2**10
NEAR_BYTES = 256 * 2**10  # reading over a gap of this size is quicker than another request
ATTEMPTS = 5


class _Changed(Exception):
    """What was read is not, or may not be, of the version that was meant."""


@dataclass(eq=False)
class Objects:
    """URLs are canonical. `size` bytes from `offset` are a file of their own, and no size means all."""

    catalog: Catalog
    downloads: Downloads

    def entry(self, url: str) -> Entry:
        """Raises the `OSError` that a local file would."""
        if (entry := self.catalog.entry(url)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
        return entry

    def open(self, url: str, offset: int = 0, size: int | None = None, private: bool = False) -> io.FileIO:
        """A local copy, which another process can open by its `name` for as long as it is open here."""
        return self._current(url, lambda e: self.downloads.open(*self._span(url, e, offset, size), private))

    def prepare(self, url: str, offset: int = 0, size: int | None = None) -> None:
        """Download what `open` will need."""
        self._current(url, lambda entry: self.downloads.prepare(*self._span(url, entry, offset, size)))

    def open_joined(self, urls: Sequence[str], private: bool = False) -> tuple[io.FileIO, list[int]]:
        """Small objects end to end in one local copy, and the size of each."""

        def fetch(fill: Fill) -> bytes:
            fill(buffer := io.BytesIO())
            return buffer.getvalue()

        def join(_: Entry) -> tuple[io.FileIO, list[int]]:
            keys, sizes, fills = zip(
                *(self._span(url, self.entry(url), 0, None) for url in urls), strict=True
            )

            def fill(file: BinaryIO) -> None:
                file.writelines(overlapped(fetch, fills))

            return self.downloads.open("\n".join(keys), sum(sizes), fill, private), list(sizes)

        return self._current(urls[0], join)

    def extract(self, url: str, label: str, read: Callable[[BinaryIO], bytes]) -> bytes:
        """What `read` makes of a few parts of a large object. It is kept under `label`, and they are not."""

        def make(entry: Entry, note_progress: Callable[[], object]) -> bytes:
            def read_part(start: int, end: int) -> bytes:
                note_progress()
                return self._read(url, entry, start, end)

            try:
                made = read(io.BufferedReader(_Skimmed(read_part, entry.size)))
            except UserError:  # an object that was replaced meanwhile looks damaged
                self._require_version(url, entry)
                raise
            self._require_version(url, entry)
            return made

        return self._current(url, lambda e: self.downloads.remembered(_key(url, e, label), partial(make, e)))

    def _current(self, url: str, use: Callable[[Entry], T]) -> T:
        for _ in range(ATTEMPTS):
            if (entry := self.entry(url)).is_folder:
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), url)
            try:
                return use(entry)
            except _Changed:
                log.debug("%s has changed since it was listed", url)
        raise RunError(f"{url} changed each time that it was read, {ATTEMPTS} times")

    def _span(self, url: str, entry: Entry, offset: int, size: int | None) -> tuple[str, int, Fill]:
        end = entry.size if size is None else min(offset + size, entry.size)
        start = min(offset, end)

        def fill(file: BinaryIO) -> None:
            digest = hashlib.md5(usedforsecurity=False)
            for position in range(start, end, CHUNK_BYTES):
                file.write(data := self._read(url, entry, position, min(position + CHUNK_BYTES, end)))
                digest.update(data)
            if digest.hexdigest() not in entry.version:  # most small objects' ETag, which saves a request
                self._require_version(url, entry)

        return _key(url, entry, f"{start}-{end}"), end - start, fill

    def _read(self, url: str, entry: Entry, start: int, end: int) -> bytes:
        try:
            data = self.catalog.ask(url, lambda remote: remote.read_bytes(start, end))
        except FileNotFoundError:
            data = b""
        except UserError:  # so is a range beyond the end of an object that has shrunk
            self._require_version(url, entry)
            raise
        if len(data) != end - start:
            self.catalog.refresh(url)
            raise _Changed
        return data

    def _require_version(self, url: str, entry: Entry) -> None:
        if self.catalog.refresh(url) != entry:
            raise _Changed


def _key(url: str, entry: Entry, part: str) -> str:
    return f"{url}|{entry.size}|{entry.version}|{part}"


class _Skimmed(io.RawIOBase):
    """An object as a file. It reads further ahead while the reads lie close together."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size = read, size
        self._position, self._start, self._held = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise ValueError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if (position := self._position) >= self._size:
            return 0
        if not 0 <= position - self._start < len(self._held):
            is_near = 0 <= position - self._start - len(self._held) < NEAR_BYTES
            count = min(max(2 * len(self._held) * is_near, LEAST_READ_AHEAD), CHUNK_BYTES)
            self._start, self._held = position, self._read(position, min(position + count, self._size))
        data = memoryview(self._held)[position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
