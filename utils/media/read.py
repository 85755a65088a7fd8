"""Probing, reading and verifying a video or an image. The content decides which it is, never the name."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from threading import Lock
from typing import BinaryIO

from cachetools import LRUCache, cached

from ..errors import Unfit, Unreadable, Unusable, UserError
from .decord_backend import read_with_decord
from .image import is_image, probe_image, read_image
from .picture import MAX_PIXELS, Pixels
from .spans import Span, find_span
from .timeline import Timeline, survey
from .types import Backend, Crop, MediaFile, MediaInfo, Progress, check_backend
from .video import decode_span, read_video

_REMEMBERED_FILES = 1024
_MOMENTS_OF_A_FILE = 8192


def probe(file: MediaFile, progress: Progress | None = None) -> MediaInfo:
    """Measure a file, and check that it is whole and that its first frame decodes.

    Raises `Unreadable`. `progress` is called again and again while the work advances.
    """
    with _open(file, progress) as (source, image):
        if image:
            return find_span(file.excerpt, probe_image(source)).info
        return _surveyed(file, progress)[1].info


def verify(file: MediaFile, progress: Progress | None = None) -> MediaInfo:
    """`probe`, then decode every frame, or those of the file's excerpt."""
    with _open(file, progress) as (source, image):
        if image:
            return find_span(file.excerpt, probe_image(source)).info
        timeline, span = _surveyed(file, progress)
        for _ in decode_span(source, timeline, span):
            if progress is not None:  # A few bytes may hold many frames.
                progress()
        return span.info


def read_clip(
    path: str | os.PathLike[str] | MediaFile,
    frames: int,
    fps: float,
    start: float = 0.0,
    size: Sequence[int] | None = None,
    *,
    crop: Crop = Crop(),  # noqa: B008 (it is frozen)
    backend: Backend = "av",
) -> Pixels:
    """Read a clip as uint8 RGB [frames, height, width, 3]. An image is a clip of one frame.

    Frame k is the picture on screen `start + k / fps` seconds after the first frame. With a `size` of
    (width, height), the picture is scaled to cover it and cropped as `crop` says.

    Raises `Unfit` if the file is too short, and `Unreadable` if it is missing or damaged.
    """
    file = path if isinstance(path, MediaFile) else MediaFile(os.fspath(path)).connected()
    try:
        return read(file, frames, fps, start, size, crop, backend)
    except Unusable as error:
        raise type(error)(error.kind, f"{file}: {error.detail}" if error.detail else str(file)) from error


def read(
    file: MediaFile,
    frames: int,
    fps: float,
    start: float,
    size: Sequence[int] | None,
    crop: Crop,
    backend: Backend,
    progress: Progress | None = None,
) -> Pixels:
    """`read_clip` for callers that name the file themselves when it is refused.

    `progress` is called while the file is measured, but not while the clip is decoded.
    """
    check_backend(backend)
    _check_request(frames, fps, start, size)
    frames, fps, start = int(frames), float(fps), float(start)
    target = None if size is None else (int(size[0]), int(size[1]))
    with _open(file) as (source, image):
        if image:
            clip = read_image(source, target, crop, file.excerpt)
            if frames > 1 or start > 0:
                raise Unfit("too short", f"it is one image, and {_need(frames, fps, start)}")
            return clip
        timeline, span = _surveyed(file, progress)
        info = span.info
        if not info.fits(frames, fps, start):
            raise Unfit("too short", f"it lasts {info.duration:.6g} s, and {_need(frames, fps, start)}")
        ticks = [timeline.tick(span.moment(start + (k / fps if k else 0))) for k in range(frames)]
        target = target or (info.width, info.height)
        if backend == "decord" and span.box is None:
            decoded = read_with_decord(file.whole(), source, timeline, ticks, target, crop)
            if decoded is not None:
                return decoded
        return read_video(source, timeline, ticks, target, crop, span.box)


def _need(frames: int, fps: float, start: float) -> str:
    what = f"{frames} frames at {fps:g} fps" if frames > 1 else "a frame"
    last = start + (frames - 1) / fps if frames > 1 else start
    return f"reading {what}{f' from {start:g} s' if start else ''} needs more than {last:.6g} s"


def _check_request(frames: object, fps: object, start: object, size: object) -> None:
    if not isinstance(frames, Integral) or int(frames) < 1:
        raise UserError(f"frames must be a whole number of at least 1, not {frames!r}.")
    # One frame has no rate, so an image's own fps of zero will do.
    if not isinstance(fps, Real) or not 0 <= float(fps) < math.inf or (fps == 0 and int(frames) > 1):
        raise UserError(f"fps must be a number above 0, not {fps!r}.")
    if not isinstance(start, Real) or not 0 <= float(start) < math.inf:
        raise UserError(f"start must be 0 or more seconds, not {start!r}.")
    if size is None:
        return
    sides = list(size) if isinstance(size, Iterable) else []
    if len(sides) != 2 or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise UserError(f"size must be (width, height) in whole pixels, not {size!r}.")
    if int(sides[0]) * int(sides[1]) > MAX_PIXELS:
        raise UserError(f"size {sides[0]}x{sides[1]} is above the limit of {MAX_PIXELS:,} pixels.")


@contextmanager
def _open(file: MediaFile, progress: Progress | None = None) -> Iterator[tuple[BinaryIO, bool]]:
    """The file's bytes, and whether they are a still image."""
    try:
        with file.open(progress) as source:
            head = source.read(16)
            if not head:
                raise Unreadable("empty")
            source.seek(0)
            yield source, is_image(head)
    except OSError as error:
        raise Unreadable("cannot open", error.strerror or str(error)) from error


def _surveyed(file: MediaFile, progress: Progress | None) -> tuple[Timeline, Span]:
    found = _survey(file.whole(), file.excerpt is not None and file.excerpt.is_timed, progress)
    if not isinstance(found, Timeline):
        raise Unreadable(*found)
    return found, find_span(file.excerpt, found.info, found.moments)


def _weight(found: object) -> int:
    """A long file's moments take the room of many files."""
    moments = found.moments if isinstance(found, Timeline) else None
    return 1 if moments is None else min(1 + len(moments) // _MOMENTS_OF_A_FILE, _REMEMBERED_FILES)


@cached(LRUCache(_REMEMBERED_FILES, _weight), lambda file, timed, _: (file.signature(), timed), Lock())
def _survey(file: MediaFile, timed: bool, progress: Progress | None) -> Timeline | tuple[str, str]:
    """The survey of a video, or why it failed. It is made once for as long as the file stays the same."""
    with file.open(progress) as source:
        try:
            return survey(source, timed)
        except Unreadable as error:
            return error.kind, error.detail
