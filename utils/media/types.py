"""Names for a media file, for what it holds, and for how it is cropped."""

import hashlib
import io
import math
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from cachetools import LRUCache, cached

from ..errors import Unreadable, UserError, suggest
from ..storage.urls import check_url, is_url

if TYPE_CHECKING:  # a decoder's process is given local files, and starts sooner without this
    from ..storage.objects import Objects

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


class Box(NamedTuple):
    """A rectangle of the picture as a player shows it, in pixels."""

    x: int
    y: int
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height} at ({self.x}, {self.y})"

    def scaled(self, old: tuple[int, int], new: tuple[int, int]) -> "Box":
        """Its place once a picture of the size `old` has the size `new`. The edges are rounded inwards."""

        def side(start: int, length: int, before: int, after: int) -> tuple[int, int]:
            low = min(-(-start * after // before), after - 1)
            return low, max(1, (start + length) * after // before - low)

        x, width = side(self.x, self.width, old[0], new[0])
        y, height = side(self.y, self.height, old[1], new[1])
        return Box(x, y, width, height)


class Excerpt(NamedTuple):
    """The part of a file that counts: from `start` up to `end`, and within `box`."""

    start: float = 0.0
    end: float | None = None
    """None is the file's own end. The frame that appears at `end` is not part of the excerpt."""
    box: Box | None = None
    unit: Literal["seconds", "frames"] = "seconds"
    """Of `start` and `end`, which count from the first frame."""

    def __str__(self) -> str:
        times = f"{self.at(self.start)} to {'the end' if self.end is None else self.at(self.end)}"
        return ", ".join([times] * (self.is_timed or self.box is None) + [str(self.box)] * bool(self.box))

    @property
    def is_timed(self) -> bool:
        """Whether it names a span of time, and not just a box."""
        return self.start != 0 or self.end is not None

    def at(self, value: float) -> str:
        """A start or an end, for a message."""
        return f"frame {value:.10g}" if self.unit == "frames" else f"{round(value, 3):.10g} s"

    def key(self) -> str:
        """A text that differs between excerpts. It is empty for all of a file."""
        end = None if self.end is None else float(self.end)
        times = f"|{self.unit} {float(self.start)!r} {end!r}" if self.is_timed else ""
        return times + ("" if self.box is None else "|box " + " ".join(str(int(n)) for n in self.box))

    def carried(self, own: "MediaInfo", other: "MediaInfo") -> "Excerpt":
        """The same part of a companion file, such as a mask. `own` and `other` describe the whole files."""
        box = self.box and self.box.scaled((own.width, own.height), (other.width, other.height))
        if not (own.duration and other.duration):
            return Excerpt(box=box)
        if self.unit == "frames" and round(own.duration * own.fps) != round(other.duration * other.fps):
            return Excerpt(self.start / own.fps, None if self.end is None else self.end / own.fps, box)
        return self._replace(box=box)


class MediaFile(NamedTuple):
    """A file, or a `member` of an uncompressed tar that is read in place at `offset`. `path` may be a URL."""

    path: str
    offset: int = 0
    size: int | None = None
    member: str | None = None
    objects: "Objects | None" = None
    """What a URL is read through."""
    copy_of: str | None = None
    """For a download, the signature of the whole original."""
    excerpt: Excerpt | None = None
    """Readers treat it as if it were the whole file."""

    def __str__(self) -> str:
        name = self.path if self.member is None else f"{self.path}/{self.member}"
        return f"{name} [{self.excerpt}]" if self._excerpt_key() else name

    def whole(self) -> "MediaFile":
        """Itself without the excerpt."""
        return self if self.excerpt is None else self._replace(excerpt=None)

    @property
    def is_image(self) -> bool:
        """Whether the name says so. Readers go by the content."""
        return Path(self.member or self.path).suffix.lower() in IMAGE_SUFFIXES

    @property
    def is_remote(self) -> bool:
        return is_url(self.path)

    def connected(self) -> "MediaFile":
        """Itself, or for a bare URL, the same with the default folder of downloads."""
        return self._replace(objects=self._objects()) if self.is_remote else self

    def open(self, progress: Progress | None = None) -> io.BufferedReader:
        """A seekable binary file of just these bytes. `progress` is called whenever some are fetched."""
        size = self.length()
        if self.is_remote:
            return io.BufferedReader(_Span(self._download(), 0, size, progress))
        with _refusing():
            return io.BufferedReader(_Span(io.FileIO(self.path), self.offset, size, progress))

    @contextmanager
    def local_copy(self, private: bool = False) -> Iterator["MediaFile"]:
        """A remote file's bytes, for any process to open within the block. `private` ones are not shared."""
        self.length()  # it refuses a member that is cut off
        with self._download(private) as copy:
            yield MediaFile(str(copy.name), copy_of=self.whole().signature(), excerpt=self.excerpt)

    def prepare(self) -> None:
        """Download a remote file ahead of its use."""
        if self.is_remote:
            self._objects().prepare(self.path, self.offset, self.size)

    def length(self) -> int:
        """In bytes."""
        total, _ = self._stat()
        size = total - self.offset if self.size is None else self.size
        if not 0 <= size <= total - self.offset:
            raise Unreadable("cut off", f"the archive ends at byte {total:,}, before this member does")
        return size

    def signature(self) -> str:
        """A cheap token that changes whenever the content may have. Each excerpt has its own."""
        if self.copy_of is not None:
            return self.copy_of + self._excerpt_key()
        total, version = self._stat()
        place = self.path if self.is_remote else Path(self.path).absolute()
        size = total if self.size is None else self.size
        return f"{place}|{self.offset}|{size}|{version}{self._excerpt_key()}"

    def is_replaced(self, signature: str) -> bool:
        """Whether reading an object has shown that the listing which gave `signature` is out of date."""
        return self.is_remote and self.signature() != signature

    def digest(self, progress: Progress | None = None) -> str:
        """The SHA-256 of the content, in hex. An excerpt's is made from its file's, which is remembered."""
        if key := self._excerpt_key():
            return hashlib.sha256((_whole_digest(self.whole(), progress) + key).encode()).hexdigest()
        with _refusing(), self.open(progress) as source:
            return hashlib.file_digest(source, "sha256").hexdigest()

    def _excerpt_key(self) -> str:
        return "" if self.excerpt is None else self.excerpt.key()

    def _stat(self) -> tuple[int, str]:
        """The whole file's size, and a text that changes with its content."""
        if self.is_remote:
            with _refusing():
                size, version, is_folder = self._objects().entry(self.path)
            if is_folder:
                raise Unreadable("not a file")
            return size, version
        try:
            status = Path(self.path).stat()
        except OSError as error:
            raise _refusal(error) from error
        except ValueError as error:  # A null byte or a lone surrogate: no file has such a name.
            raise Unreadable("missing") from error
        if not stat.S_ISREG(status.st_mode):  # Opening a FIFO would block.
            raise Unreadable("not a file")
        return status.st_size, f"{status.st_mtime_ns}|{status.st_ctime_ns}"

    def _download(self, private: bool = False) -> io.FileIO:
        with _refusing():
            return self._objects().open(self.path, self.offset, self.size, private)

    def _objects(self) -> "Objects":
        if self.objects is not None:
            return self.objects
        from ..storage.paths import Storage

        check_url(self.path, "A media file")
        return Storage().objects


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


@cached(LRUCache(16384), key=lambda file, progress: file.signature(), lock=Lock())
def _whole_digest(file: MediaFile, progress: Progress | None) -> str:
    return file.digest(progress)


def _refusal(error: OSError) -> Unreadable:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Unreadable("missing")
    return Unreadable("cannot open", error.strerror or str(error))


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _refusal(error) from error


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
