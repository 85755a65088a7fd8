"""Probing, reading and verifying a video or an image. The content decides which it is, never the name."""

import hashlib
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from numbers import Integral, Real
from threading import Lock
from typing import BinaryIO

import numpy as np
from cachetools import LRUCache, cached

from ..errors import Unfit, Unreadable, Unusable, UserError
from .animation import has_animation
from .decord_backend import read_with_decord
from .frames import fill
from .image import Photo, is_heif, is_image, open_image
from .picture import MAX_PIXELS, Pixels
from .sequences import Animation, FrameFolder, ImageSequence
from .spans import Span, find_span
from .timeline import Timeline, survey
from .types import Backend, Crop, MediaFile, MediaInfo, Progress, check_backend
from .video import Painter, decode_span, has_other_colours, read_video

_REMEMBERED_FILES = 1024
_MOMENTS_OF_A_FILE = 8192


def probe(file: MediaFile, progress: Progress | None = None) -> MediaInfo:
    """Measure a file, and check that it is whole and that its first frame decodes.

    Raises `Unreadable`. `progress` is called again and again while the work advances.
    """
    with _open(file, progress) as content:
        if isinstance(content, Photo):
            content.decode()
            return content.span(file.excerpt).info
        if isinstance(content, ImageSequence):
            content.check(progress, in_full=False)
            return content.span.info
        return _surveyed(file, progress)[1].info


def verify(file: MediaFile, progress: Progress | None = None, samples: Pixels | None = None) -> MediaInfo:
    """`probe`, then decode every frame, or those of the file's excerpt.

    `samples` [count, height, width, 3] is filled with pictures from evenly spaced times, stretched to fit.
    """
    stretch, size = Crop("stretch"), (0, 0) if samples is None else (samples.shape[2], samples.shape[1])
    with _open(file, progress) as content:
        if isinstance(content, Photo):
            span = content.span(file.excerpt)
            if samples is None:
                content.decode()
            else:
                content.paint(samples[0], stretch, span.box)
                samples[1:] = samples[0]
            return span.info
        if isinstance(content, ImageSequence):
            content.check(progress, in_full=True)
            if samples is not None:
                samples[...] = content.read(_spread(content.span, len(samples)), size, stretch, progress)
            return content.span.info
        timeline, span = _surveyed(file, progress)
        frames = decode_span(content, timeline, span, progress)
        if samples is not None:
            ticks = [timeline.tick(span.moment(time)) for time in _spread(span, len(samples))]
            fill(frames, timeline, ticks, Painter(timeline, size, stretch, span.box).into(samples))
        deque(frames, maxlen=0)
        return span.info


def _spread(span: Span, count: int) -> list[float]:
    return [(k + 0.5) * span.info.duration / count for k in range(count)]


def digest(file: MediaFile, progress: Progress | None = None) -> str:
    """A key for the file's pictures: the digest of its content, mixed with its `rendition` if it has one."""
    content = file.digest(progress)
    steps = rendition(file, progress)
    return hashlib.sha256(f"{content}|{steps}".encode()).hexdigest() if steps else content


@cached(LRUCache(_REMEMBERED_FILES), lambda file, progress=None: file.whole().signature(), Lock())
def rendition(file: MediaFile, progress: Progress | None = None) -> str:
    """Names the step by which a file is read into other pixels than in the first release. Most have none."""
    if file.frame_rate is not None:
        return ""
    with suppress(Unreadable), _source(file, progress) as (source, head):  # Such a file has no pixels.
        if not is_image(head):
            return "colours" if has_other_colours(source) else ""
        if is_heif(head):
            return "heif"
        if has_animation(source):
            return "animation"
        with open_image(source) as photo:
            return "colours" if photo.has_other_colours else ""
    return ""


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
    (width, height), the picture is scaled to cover it and cropped as `crop` says. A local folder of
    numbered pictures plays at `fps`.

    Raises `Unfit` if the file is too short, and `Unreadable` if it is missing or damaged.
    """
    file = path if isinstance(path, MediaFile) else MediaFile(os.fspath(path)).connected()
    if file.frame_rate is None and os.path.isdir(file.path):  # noqa: PTH112
        file = file._replace(frame_rate=fps)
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
    times = (start + (k / fps if k else 0) for k in range(frames))
    with _open(file, progress, is_watched=False) as content:
        if isinstance(content, Photo):
            span = content.span(file.excerpt)
            width, height = target or (span.info.width, span.info.height)
            clip = np.empty((1, height, width, 3), np.uint8)
            content.paint(clip[0], crop, span.box)
            if frames > 1 or start > 0:
                raise Unfit("too short", f"it is one image, and {_need(frames, fps, start)}")
            return clip
        if isinstance(content, ImageSequence):
            _require_fit(info := content.span.info, frames, fps, start)
            return content.read(list(times), target or (info.width, info.height), crop)
        timeline, span = _surveyed(file, progress)
        _require_fit(span.info, frames, fps, start)
        ticks = [timeline.tick(span.moment(time)) for time in times]
        target = target or (span.info.width, span.info.height)
        if backend == "decord" and span.box is None:
            decoded = read_with_decord(file.whole(), content, timeline, ticks, target, crop)
            if decoded is not None:
                return decoded
        return read_video(content, timeline, ticks, target, crop, span.box)


def _require_fit(info: MediaInfo, frames: int, fps: float, start: float) -> None:
    if not info.fits(frames, fps, start):
        raise Unfit("too short", f"it lasts {info.duration:.6g} s, and {_need(frames, fps, start)}")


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
def _open(
    file: MediaFile, progress: Progress | None, is_watched: bool = True
) -> Iterator[Photo | ImageSequence | BinaryIO]:
    """A still image, a sequence of images, or a video's bytes. Reading those is progress if `is_watched`."""
    if file.frame_rate is not None:
        yield FrameFolder(file)
        return
    with _source(file, progress if is_watched else None) as (source, head):
        if not is_image(head):
            yield source
            return
        is_animated = has_animation(source)
        with open_image(source) as photo:
            yield Animation(file, photo, progress) if is_animated else photo


@contextmanager
def _source(file: MediaFile, progress: Progress | None) -> Iterator[tuple[BinaryIO, bytes]]:
    """The file's bytes, and the first few of them."""
    try:
        with file.open(progress) as source:
            head = source.read(16)
            if not head:
                raise Unreadable("empty")
            source.seek(0)
            yield source, head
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
