"""Clips that are a sequence of images: an animated PNG, WebP or AVIF, or a folder of frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import groupby
from threading import Lock
from typing import BinaryIO

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from ..errors import Unreadable
from .image import Photo, open_image, stored_size
from .picture import Pixels
from .spans import Moments, Span, find_span
from .types import TIME_EPSILON, Crop, MediaFile, MediaInfo, Progress

_UNSTATED_MILLISECONDS = 100  # How long browsers show a frame whose duration is zero.


class ImageSequence(ABC):
    """The frames of a file's excerpt."""

    def __init__(self, file: MediaFile, whole: MediaInfo, moments: Moments, slack: float) -> None:
        self.span: Span = find_span(file.excerpt, whole, moments)
        self._moments, self._slack = moments, slack

    @abstractmethod
    def _frame(self, index: int) -> AbstractContextManager[Photo]:
        """One frame, which is open within the block. Ascending order is the fastest."""

    @abstractmethod
    def check(self, progress: Progress | None, in_full: bool) -> None:
        """Raise `Unreadable` if a frame's header is bad, or with `in_full`, if it does not decode."""

    def read(
        self, times: Sequence[float], size: tuple[int, int], crop: Crop, progress: Progress | None = None
    ) -> Pixels:
        """The frames on screen at `times` of the excerpt, as [frames, height, width, 3]."""
        clip = np.empty((len(times), size[1], size[0], 3), np.uint8)
        runs = [(index, len(list(run))) for index, run in groupby(map(self._index, times))]
        done = 0
        for index, count in runs:
            with self._frame(index) as photo:
                photo.paint(clip[done], crop, self.span.box)
            clip[done + 1 : done + count] = clip[done]
            done += count
            if progress is not None:
                progress()
        return clip

    def _index(self, seconds: float) -> int:
        return int(np.searchsorted(self._moments, self.span.moment(seconds) + self._slack, "right")) - 1


class Animation(ImageSequence):
    """Each frame stays for its own duration, and the animation plays once."""

    def __init__(self, file: MediaFile, photo: Photo, progress: Progress | None) -> None:
        self._photo = photo
        self._first = int(bool(photo.image.info.get("default_image")))  # An APNG's poster is not played.
        edges = _frame_edges(file.whole(), photo, self._first, progress)
        slack, steady = TIME_EPSILON, np.linspace(0, edges[-1], len(edges))
        if 0 < np.ptp(np.diff(edges)) <= 1 and np.abs(steady - edges).max() < 1:
            edges, slack = steady, slack + 0.0005  # A steady rate that was rounded to milliseconds.
        duration = float(edges[-1]) / 1000
        whole = MediaInfo(*photo.size, duration, (len(edges) - 1) / duration)
        super().__init__(file, whole, edges[:-1] / 1000, slack)

    def check(self, progress: Progress | None, in_full: bool) -> None:
        """Measuring it has decoded every frame."""

    def _frame(self, index: int) -> AbstractContextManager[Photo]:
        self._photo.image.seek(self._first + index)
        return nullcontext(self._photo)


@cached(LRUCache(1024), key=lambda file, *_: file.signature(), lock=Lock())
def _frame_edges(file: MediaFile, photo: Photo, first: int, progress: Progress | None) -> NDArray[np.float64]:
    """When each frame appears, and when the last one leaves, in milliseconds."""
    image, edges = photo.image, [0.0]
    for index in range(first, getattr(image, "n_frames", 1)):
        image.seek(index)
        image.load()  # WebP and AVIF state a frame's duration only once it is decoded.
        # AVIF's durations are rounded one by one, so their sum would drift from its timestamps.
        if image.format == "AVIF" and index and image.info["timestamp"] > edges[-2]:
            edges[-1] = image.info["timestamp"]
        edges.append(edges[-1] + (image.info.get("duration") or _UNSTATED_MILLISECONDS))
        if progress is not None:
            progress()
    return np.array(edges, np.float64)


class FrameFolder(ImageSequence):
    """Frames of one size, at the file's `frame_rate`."""

    def __init__(self, file: MediaFile) -> None:
        assert file.frame_rate is not None
        rate, self._files = float(file.frame_rate), file.frames()
        with self._open(0) as source, open_image(source) as photo:
            self._size = photo.size
        whole = MediaInfo(*self._size, len(self._files) / rate, rate)
        super().__init__(file, whole, np.arange(len(self._files), dtype=np.float64) / rate, TIME_EPSILON)

    def check(self, progress: Progress | None, in_full: bool) -> None:
        for index in range(self._index(0), self._index(self.span.info.duration) + 1):
            is_doubtful = in_full
            if not in_full:
                with self._open(index) as source:
                    is_doubtful = stored_size(source) != self._size  # It may yet be turned.
            if is_doubtful:
                with self._frame(index) as photo:
                    photo.decode()
            if progress is not None:
                progress()

    @contextmanager
    def _frame(self, index: int) -> Iterator[Photo]:
        with self._open(index) as source, open_image(source) as photo:
            if photo.size != self._size:
                sizes = (*photo.size, self._files[0][0], *self._size)
                raise Unreadable("frames differ in size", "it is {}x{}, and {} is {}x{}".format(*sizes))
            yield photo

    @contextmanager
    def _open(self, index: int) -> Iterator[BinaryIO]:
        """Whatever is wrong with the frame is reported with its name."""
        name, file = self._files[index]
        try:
            if not file.length():
                raise Unreadable("empty")
            with file.open() as source:
                yield source
        except Unreadable as error:
            raise Unreadable(error.kind, f"{name}: {error.detail}" if error.detail else name) from error
