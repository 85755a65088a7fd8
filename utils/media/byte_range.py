"""A run of bytes inside a file, as a file of its own."""

import io
import os
from collections.abc import Callable
from typing import Any


class ByteRange(io.RawIOBase):
    """`size` bytes from `offset`. `progress` is called whenever some are read."""

    def __init__(
        self, file: io.FileIO, offset: int, size: int, progress: Callable[[], object] | None
    ) -> None:
        self._file, self._offset, self._size, self._progress = file, offset, size, progress
        self._position = 0
        self._allowance = 16 * size + (1 << 26)  # A reader that fetches more is going in circles.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        self._file.seek(self._offset + self._position)
        count = self._file.readinto(memoryview(buffer)[: self._size - self._position])
        self._position += count
        self._allowance -= count
        if self._progress is not None and self._allowance > 0:
            self._progress()
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
