"""Names for a media file, for what it holds, and for how it is cropped."""

import hashlib
import io
import math
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from ..errors import Unreadable, UserError, suggest

VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".asf", ".avi", ".f4v", ".flv", ".gif", ".m2ts", ".m2v", ".m4v", ".mkv", ".mov", ".mp4"}
    | {".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".qt", ".ts", ".vob", ".webm", ".wmv", ".y4m"}
)
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)

TIME_EPSILON = 1e-6
"""Seconds within which two moments count as one: far above float rounding, far below any frame."""

Progress = Callable[[], object]
Backend = Literal["av", "decord"]


def check_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise UserError(f"There is no video backend {backend!r}. {suggest(backend, get_args(Backend))}")


class MediaFile(NamedTuple):
    """A file, or a `member` of an uncompressed tar that is read in place at `offset`."""

    path: str
    offset: int = 0
    size: int | None = None
    member: str | None = None

    def __str__(self) -> str:
        return self.path if self.member is None else f"{self.path}/{self.member}"

    @property
    def is_image(self) -> bool:
        """Whether the name says so. Readers go by the content."""
        return Path(self.member or self.path).suffix.lower() in IMAGE_SUFFIXES

    def open(self, progress: Progress | None = None) -> io.BufferedReader:
        """A seekable binary file of just these bytes. `progress` is called whenever some are fetched."""
        total = self._stat().st_size
        size = total - self.offset if self.size is None else self.size
        if not 0 <= size <= total - self.offset:
            raise Unreadable("cut off", f"the archive ends at byte {total:,}, before this member does")
        try:
            raw = io.FileIO(self.path)
        except OSError as error:
            raise _refusal(error) from error
        return io.BufferedReader(_Span(raw, self.offset, size, progress))

    def signature(self) -> str:
        """A cheap token that changes whenever the content may have."""
        status = self._stat()
        size = status.st_size if self.size is None else self.size
        return f"{Path(self.path).absolute()}|{self.offset}|{size}|{status.st_mtime_ns}|{status.st_ctime_ns}"

    def digest(self, progress: Progress | None = None) -> str:
        """The SHA-256 of the content, in hex."""
        try:
            with self.open(progress) as source:
                return hashlib.file_digest(source, "sha256").hexdigest()
        except OSError as error:
            raise _refusal(error) from error

    def _stat(self) -> os.stat_result:
        try:
            status = Path(self.path).stat()
        except OSError as error:
            raise _refusal(error) from error
        except ValueError as error:  # A null byte or a lone surrogate: no file has such a name.
            raise Unreadable("missing") from error
        if not stat.S_ISREG(status.st_mode):  # Opening a FIFO would block.
            raise Unreadable("not a file")
        return status


class MediaInfo(NamedTuple):
    """A file as a player shows it. An image has a `duration` and an `fps` of zero."""

    width: int
    height: int
    duration: float
    """Seconds from the first frame to the end of the last."""
    fps: float
    """The mean frame rate."""

    def windows(self, frames: int, fps: float) -> int:
        """How many starts on the 1/`fps` grid fit a clip of `frames` frames. Zero means too short."""
        if self.duration <= TIME_EPSILON:
            return int(frames == 1)
        moments = max(1, math.ceil((self.duration - TIME_EPSILON) * fps))
        return max(0, moments - frames + 1)

    def fits(self, frames: int, fps: float, start: float = 0.0) -> bool:
        """Whether a clip's last frame falls before the end, by the rule that `windows` counts with."""
        last = start + (frames - 1) / fps if frames > 1 else start
        # Half the margin, so that rounding never refuses a start that `windows` offered.
        return last == 0 or last < self.duration - TIME_EPSILON / 2


@dataclass(frozen=True)
class Crop:
    """How a picture is brought to a size.

    "cover" scales it to cover the size and cuts off the slack; `x` and `y` place the cut, from 0 (keep the
    left or top) to 1. "stretch" scales each side on its own. `flip` mirrors the result left to right.
    """

    mode: Literal["cover", "stretch"] = "cover"
    x: float = 0.5
    y: float = 0.5
    flip: bool = False

    def __post_init__(self) -> None:
        if self.mode not in ("cover", "stretch"):
            raise UserError(f"A crop's mode is 'cover' or 'stretch', not {self.mode!r}.")
        if not (0 <= self.x <= 1 and 0 <= self.y <= 1):
            raise UserError(f"A crop's x and y lie between 0 and 1, but are {self.x} and {self.y}.")


def _refusal(error: OSError) -> Unreadable:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Unreadable("missing")
    return Unreadable("cannot open", error.strerror or str(error))


class _Span(io.RawIOBase):
    """A run of bytes inside a file, as a file of its own."""

    def __init__(self, file: io.FileIO, offset: int, size: int, progress: Progress | None) -> None:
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
