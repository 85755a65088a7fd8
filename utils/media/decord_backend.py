"""The decord backend, which takes only the reads on which it agrees with PyAV bit for bit."""

import warnings
from functools import cache, lru_cache
from types import ModuleType
from typing import BinaryIO

import numpy as np

from ..errors import Unreadable
from .picture import Framing, Orientation, Pixels
from .stream import open_stream
from .sweep import frames_from
from .timeline import Timeline
from .types import Crop, MediaFile
from .video import has_other_colours, read_video

_LONGEST_SECONDS = 60  # Vetting decodes the whole file, which does not pay for a long one.


def read_with_decord(
    file: MediaFile, source: BinaryIO, timeline: Timeline, ticks: list[int], size: tuple[int, int], crop: Crop
) -> Pixels | None:
    """The frames on screen at `ticks` as [frames, height, width, 3], or None if PyAV should read them."""
    decord = _decord()
    shown = timeline.info.width, timeline.info.height
    framing = Framing(shown, timeline.orientation, size, crop)
    # decord's scaler ignores where colour samples sit, and it knows nothing of pixel aspect or mirroring.
    as_stored = framing.scaled == shown and timeline.aspect == 1 and timeline.orientation == Orientation()
    if decord is None or not as_stored or timeline.info.duration > _LONGEST_SECONDS:
        return None
    times = _vetted_times(file, file.signature(), timeline)
    if times is None:
        return None
    indices = [min((tick - times.start) // times.step, len(times) - 1) for tick in ticks]
    try:
        pictures = _decode(source, indices)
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


def _decode(source: BinaryIO, indices: list[int]) -> list[Pixels]:
    """The frames at the ascending `indices`, read in order because decord's seeks miss in an open GOP."""
    import decord

    source.seek(0)  # It reads from memory, so its own FFmpeg never takes a name for a URL.
    reader = decord.VideoReader(source, num_threads=1)  # Never kept: one that crosses a fork deadlocks.
    pictures: dict[int, Pixels] = {}
    for index in range(indices[-1] + 1):
        frame = reader.next()
        if index in indices:
            pictures[index] = frame.asnumpy()
    return [pictures[index] for index in indices]


@lru_cache(maxsize=1024)
def _vetted_times(file: MediaFile, signature: str, timeline: Timeline) -> range | None:
    """The time of each frame, if decord can be trusted with the file as it is at `signature`.

    decord hides damage, can spin when the header's frame count is wrong, and counts frames, not seconds.
    So PyAV decodes the file once, and the two must agree on the first and the last frame.
    """
    import decord

    with file.open() as source:
        with open_stream(source) as stream:
            alone = len(stream.container.streams.video) == 1
            if stream.format != "mov" or stream.codec.name not in ("h264", "hevc") or not alone:
                return None
            count, step = stream.video.frames, stream.step
        times = range(timeline.first, timeline.first + count * step, step)
        size = timeline.info.width, timeline.info.height
        try:
            if not timeline.stamped or has_other_colours(source):
                return None
            if [tick for tick, _ in frames_from(source, timeline, timeline.first)] != list(times):
                return None
            ours = read_video(source, timeline, [times[0], times[-1]], size, Crop())
            agree = np.array_equal(_decode(source, [0, count - 1]), ours)
        except (Unreadable, decord.DECORDError, RuntimeError, StopIteration):  # PyAV has the last word.
            return None
    return times if agree else None
