"""The decord backend, which reads only the files on which it agrees with PyAV."""

import warnings
from bisect import bisect_right
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np

from ..errors import Unreadable
from .picture import Framing, Orientation, Pixels
from .stream import open_stream
from .timeline import Timeline
from .types import Crop, MediaFile
from .video import decode_all, read_video

_LONGEST_SECONDS = 60  # Vetting decodes the whole file, which does not pay for a long one.


def read_with_decord(
    file: MediaFile, source: BinaryIO, timeline: Timeline, ticks: list[int], size: tuple[int, int], crop: Crop
) -> Pixels | None:
    """The frames on screen at `ticks` as [frames, height, width, 3], or None if PyAV should read them."""
    decord = _decord()
    plain = timeline.orientation == Orientation() and timeline.stamped and not timeline.interlaced
    if decord is None or not plain or timeline.info.duration > _LONGEST_SECONDS:
        return None
    framing = Framing((timeline.info.width, timeline.info.height), timeline.orientation, size, crop)
    try:
        times = _vetted_times(file, file.signature(), timeline, framing.scaled)
        if times is None:
            return None
        indices = [bisect_right(times, tick) - 1 for tick in ticks]
        pictures = _reader(source, framing.scaled).get_batch(indices).asnumpy()
    except (decord.DECORDError, RuntimeError):
        return None
    clip = np.empty((len(ticks), size[1], size[0], 3), np.uint8)
    for picture, out in zip(pictures, clip, strict=True):
        framing.cut(picture, out)
    return clip


@cache
def _decord() -> ModuleType | None:
    try:
        import decord
    except (ImportError, OSError) as error:
        warnings.warn(f"decord cannot be loaded ({error}), so PyAV reads every file.", stacklevel=1)
        return None
    module: ModuleType = decord
    return module


def _reader(source: BinaryIO, size: tuple[int, int]) -> Any:
    import decord

    # From memory, so that decord's own FFmpeg never takes a name for a URL. Readers are never kept: one that
    # crosses a fork deadlocks.
    source.seek(0)
    return decord.VideoReader(source, width=size[0], height=size[1], num_threads=1)


@lru_cache(maxsize=256)
def _vetted_times(file: MediaFile, signature: str, timeline: Timeline, size: tuple[int, int]) -> range | None:
    """The time of each frame, if decord can be trusted with this file at this size.

    decord hides damage, can spin when the header's frame count is wrong, and seeks to wrong frames at a
    variable rate. So PyAV decodes the file once, and the two must agree on the first and the last frame.
    """
    with file.open() as source:
        with open_stream(source, lambda: None) as stream:
            alone = len(stream.container.streams.video) == 1
            if stream.format != "mov" or stream.codec.name not in ("h264", "hevc", "mpeg4") or not alone:
                return None
            listed, step = stream.video.frames, stream.step
        times = range(timeline.first, timeline.first + listed * step, step)
        try:
            if list(decode_all(source, timeline, lambda: None)) != list(times):
                return None
        except Unreadable:  # PyAV will tell whether the damage touches the wanted frames.
            return None
        ours = read_video(source, timeline, [times[0], times[-1]], size, Crop("stretch"), lambda: None)
        reader = _reader(source, size)
        if len(reader) != listed or not np.array_equal(reader.get_batch([0, listed - 1]).asnumpy(), ours):
            return None
    return times
