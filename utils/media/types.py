"""Names for a media file, for what it holds, and for how it is cropped."""

import hashlib
import io
import math
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from cachetools import LRUCache, cached

from ..errors import Unreadable, UserError, suggest
from ..storage.urls import check_url, is_url
from .byte_range import ByteRange

if TYPE_CHECKING:  # a decoder's process is given local files, and starts sooner without this
    from ..storage.objects import Objects

VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".asf", ".avi", ".f4v", ".flv", ".gif", ".m2ts", ".m2v", ".m4v", ".mkv", ".mov", ".mp4"}
    | {".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".qt", ".ts", ".vob", ".webm", ".wmv", ".y4m"}
    | {".apng"}
)
HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
IMAGE_SUFFIXES = HEIF_SUFFIXES | frozenset(
    {".avif", ".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)

TIME_EPSILON = 1e-6
"""Seconds within which two moments count as one: far above float rounding, far below any frame."""

_COMPANION = re.compile(r"(-masklabel|-condlabel|\.mask)\.[^.]+$", re.IGNORECASE)
_NUMBER = re.compile("([0-9]+)")

Progress = Callable[[], object]
Backend = Literal["av", "decord"]


def check_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise UserError(f"There is no video backend {backend!r}. {suggest(backend, get_args(Backend))}")


def frame_names(names: Iterable[str]) -> list[str]:
    """Which of a folder's files are its frames, in the order of their numbers.

    They are the largest series of visible images whose names differ only in their numbers, masks aside.
    Of two equal ones, the one with the shorter name wins.
    """
    series: dict[str, list[tuple[list[int], str]]] = {}
    for name in names:
        parts = _NUMBER.split(name)
        is_image = name[name.rfind(".") :].lower() in IMAGE_SUFFIXES
        if is_image and len(parts) > 1 and not name.startswith(".") and not _COMPANION.search(name):
            series.setdefault("/".join(parts[::2]).lower(), []).append((list(map(int, parts[1::2])), name))
    if not series:
        return []
    largest = min(series, key=lambda pattern: (-len(series[pattern]), len(pattern), pattern))
    return [name for _, name in sorted(series[largest])]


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
    """A file, or a `member` of an uncompressed tar that is read in place at `offset`. `path` may be a URL.

    With a `frame_rate`, `path` is a folder whose numbered images are the frames of one clip.
    """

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
    frame_rate: float | None = None
    joined: tuple[tuple[str, int], ...] | None = None
    """For the download of a folder, which is one file: the name and the length of each frame in it."""

    def __str__(self) -> str:
        name = self.path if self.member is None else f"{self.path}/{self.member}"
        return f"{name} [{self.excerpt}]" if self._excerpt_key() else name

    def whole(self) -> "MediaFile":
        """Itself without the excerpt."""
        return self if self.excerpt is None else self._replace(excerpt=None)

    @property
    def is_image(self) -> bool:
        """Whether the name says so. Readers go by the content."""
        return self.frame_rate is None and Path(self.member or self.path).suffix.lower() in IMAGE_SUFFIXES

    @property
    def is_remote(self) -> bool:
        return is_url(self.path)

    def connected(self) -> "MediaFile":
        """Itself, or for a bare URL, the same with the default folder of downloads."""
        return self._replace(objects=self._objects()) if self.is_remote else self

    def open(self, progress: Progress | None = None) -> io.BufferedReader:
        """A seekable binary file of just these bytes. `progress` is called whenever some are fetched."""
        if self.frame_rate is not None:
            raise Unreadable("not a file", "it is a folder of frames")
        size = self.length()
        if self.is_remote:
            return io.BufferedReader(ByteRange(self._download(), 0, size, progress))
        with _refusing():
            return io.BufferedReader(ByteRange(io.FileIO(self.path), self.offset, size, progress))

    def frames(self) -> list[tuple[str, "MediaFile"]]:
        """The name and the file of each frame of a folder."""
        if self.frame_rate is None or not 0 < self.frame_rate < math.inf:
            raise UserError(f"{self.path}: a frame rate must be a number above 0, not {self.frame_rate!r}.")
        if self.joined is not None:
            offsets = accumulate((size for _, size in self.joined), initial=0)
            return [(name, MediaFile(self.path, next(offsets), size)) for name, size in self.joined]
        objects = self._objects() if self.is_remote else None
        with _refusing():
            if objects is None:
                names = os.listdir(self.path)  # noqa: PTH208 (it is several times as fast)
            elif not (names := objects.catalog.children(self.path.rstrip("/"))[0]):
                raise Unreadable("missing")
        if not (names := frame_names(names)):
            raise Unreadable("empty", "the folder has no numbered images")
        return [(name, MediaFile(f"{self.path.rstrip('/')}/{name}", objects=objects)) for name in names]

    @contextmanager
    def local_copy(self, private: bool = False) -> Iterator["MediaFile"]:
        """A remote file's bytes, for any process to open within the block. `private` ones are not shared."""
        if self.frame_rate is not None:
            names, files = zip(*self.frames(), strict=True)
            with _refusing():
                joined, sizes = self._objects().open_joined([file.path for file in files], private)
            with joined:
                own = self._replace(path=str(joined.name), objects=None, copy_of=self.whole().signature())
                yield own._replace(joined=tuple(zip(names, sizes, strict=True)))
            return
        self.length()  # it refuses a member that is cut off
        with self._download(private) as copy:
            yield MediaFile(str(copy.name), copy_of=self.whole().signature(), excerpt=self.excerpt)

    def prepare(self) -> None:
        """Download a remote file ahead of its use."""
        if self.is_remote and self.frame_rate is not None:
            self._objects().open_joined([file.path for _, file in self.frames()])[0].close()
        elif self.is_remote:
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
        if self.frame_rate is not None:
            frames = " ".join(file.digest(progress) for _, file in self.frames())
            return hashlib.sha256(f"{float(self.frame_rate)!r} fps: {frames}".encode()).hexdigest()
        with _refusing(), self.open(progress) as source:
            return hashlib.file_digest(source, "sha256").hexdigest()

    def _excerpt_key(self) -> str:
        return "" if self.excerpt is None else self.excerpt.key()

    def _stat(self) -> tuple[int, str]:
        """The whole file's size, and a text that changes with its content."""
        if self.frame_rate is not None:
            total, versions = 0, hashlib.sha256()
            for name, file in self.frames():
                try:
                    size, version = file._stat()
                except Unreadable as error:
                    raise Unreadable("damaged", f"{name}: {error}") from error
                total += size
                versions.update(os.fsencode(f"{name}|{size}|{version}/"))
            return total, f"{float(self.frame_rate)!r} fps|{versions.hexdigest()}"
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
