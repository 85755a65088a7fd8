"""Decodes a long video in order, in stretches that begin at keyframes and so share no work."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import BinaryIO

import av

from .frames import Misled, entered, packets_from
from .stream import open_stream
from .timeline import Timeline


def entry_points(source: BinaryIO, timeline: Timeline, seconds: float) -> Iterator[int]:
    """The times of the first frame, and of keyframes about `seconds` apart at which decoding can begin."""
    yield (last := timeline.first)
    for number in range(1, round(timeline.info.duration / seconds) if timeline.seekable else 1):
        with closing(_sought(source, timeline, timeline.tick(number * seconds))) as frames:
            tick, _ = next(frames, (last, None))
        if tick > last:
            yield (last := tick)


def frames_from(source: BinaryIO, timeline: Timeline, first: int) -> Generator[tuple[int, av.VideoFrame]]:
    """Each frame with its time, from the keyframe before the time `first` to the end."""
    if first > timeline.first:
        with closing(_sought(source, timeline, first)) as frames:
            if found := next(frames, None):
                yield found
                yield from frames
                return
    with open_stream(source) as stream:
        yield from stream.timed(stream.packets(), timeline.stamped)


def _sought(source: BinaryIO, timeline: Timeline, first: int) -> Generator[tuple[int, av.VideoFrame]]:
    """Nothing, if seeking does not lead to a keyframe."""
    with suppress(Misled), open_stream(source) as stream:
        if (packets := packets_from(stream, timeline, first)) is not None:
            yield from entered(stream.timed(packets, timeline.stamped), timeline, first)
