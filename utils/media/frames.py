"""Decodes the frames that are on screen at given times, and as few others as possible."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import BinaryIO

import av
from av.video.frame import PictureType

from ..errors import Unreadable
from .stream import Packet, Stream, open_stream
from .timeline import REORDER_LIMIT, Timeline

Sink = Callable[[av.VideoFrame, slice], None]
"""Takes a frame and the positions in the clip that show it."""

_PLAN_BYTES = 1 << 28  # A window with more compressed data than this is decoded as it is read.


class Misled(Exception):
    """The container's keyframe flags or timestamps did not lead to the wanted frames."""


def select_frames(source: BinaryIO, timeline: Timeline, ticks: list[int], sink: Sink) -> None:
    """Give `sink` the frame on screen at each of the ascending `ticks`.

    Each shortcut checks that it got the frames it planned for. If not, a plainer way takes over, down to
    decoding the file from its start.
    """
    # An interlaced frame may be spread over two packets, so no plan can be made from packets.
    ways = [_planned, _in_order] if timeline.stamped and not timeline.interlaced else [_in_order]
    for way in ways:
        try:
            with open_stream(source) as stream:
                packets = packets_from(stream, timeline, ticks[0])
                if packets is not None:
                    return way(stream, timeline, packets, ticks, sink)
            with open_stream(source) as stream:
                return way(stream, timeline, stream.packets(), ticks, sink)
        except Misled:
            continue
    with open_stream(source) as stream:
        return fill(stream.timed(stream.packets(), timeline.stamped), timeline, ticks, sink)


def packets_from(stream: Stream, timeline: Timeline, tick: int) -> Iterator[Packet] | None:
    """Packets from a keyframe that is shown by `tick`. None if seeking found none and lost the start."""
    if not timeline.stamped:  # Such a frame's time is that of a later packet.
        tick -= REORDER_LIMIT * stream.step
    if not timeline.seekable or tick <= timeline.first:
        return stream.packets()
    if stream.codec.name == "mpeg4":  # The first packet names the encoder, whose quirks the decoder copies.
        stream.codec.decode(next(stream.packets()))
    back = 0
    while True:
        try:
            stream.seek(max(tick - back, timeline.first))
        except av.FFmpegError:
            return None
        packets = stream.packets()
        key = next(packets, None)
        if key is not None and not key.is_discard and not stream.restamped:
            time = key.pts if timeline.stamped else key.dts
            if time is not None and time <= tick:
                return chain([key], packets)
        if tick - back <= timeline.first or stream.restamped:
            return None
        back = max(2 * back, 8 * stream.step)


def _planned(
    stream: Stream, timeline: Timeline, packets: Iterator[Packet], ticks: list[int], sink: Sink
) -> None:
    """Find the wanted frames among the packets, then decode those and what they refer to."""
    window = _window(packets, ticks[0], ticks[-1])
    place = {packet.pts: at for at, packet in enumerate(window) if not packet.is_discard}
    shown = sorted(time for time in place if time is not None and time >= timeline.first)
    if not shown or shown[0] > ticks[0]:
        raise Misled
    times = [shown[bisect_right(shown, tick) - 1] for tick in ticks]
    wanted = {time: slice(bisect_right(times, time - 1), bisect_right(times, time)) for time in times}
    places = {place[time] for time in wanted}
    may_skip, independent = _may_skip(stream), stream.codec.codec.intra_only

    def feed() -> Iterator[Packet]:
        for at in range(max(places) + 1):
            if may_skip:
                stream.codec.skip_frame = "DEFAULT" if at in places else "NONREF"
            if at in places or not independent:
                yield window[at]

    frames = ((frame.pts, frame) for frame in stream.decode(feed()) if frame.pts is not None)
    for time, frame in entered(frames, timeline, ticks[0]):
        if time in wanted:
            sink(frame, wanted.pop(time))
    if wanted:  # Some packets hold no picture, such as VP8's hidden frames.
        raise Misled


def _window(packets: Iterator[Packet], first: int, last: int) -> list[Packet]:
    """The packets from the keyframe before `first` up to where none that is shown by `last` can follow."""
    window: list[Packet] = []
    size, beyond = 0, 0
    for packet in packets:
        if packet.pts is None or size > _PLAN_BYTES:
            raise Misled
        if packet.is_keyframe and packet.pts <= first and not packet.is_discard:
            window, size = [], 0
        window.append(packet)
        size += packet.size
        beyond += packet.pts > last and not packet.is_discard
        if beyond > REORDER_LIMIT:
            break
    return window


def _may_skip(stream: Stream) -> bool:
    """Whether what the decoder takes for non-reference frames is really never referred to."""
    if stream.codec.name == "hevc":  # Only with one temporal layer, which its configuration record counts.
        record = stream.codec.extradata or b""
        return len(record) > 21 and record[0] == 1 and record[21] >> 3 & 7 == 1
    return stream.codec.name in ("h264", "mpeg1video", "mpeg2video")


def _in_order(
    stream: Stream, timeline: Timeline, packets: Iterator[Packet], ticks: list[int], sink: Sink
) -> None:
    fill(entered(stream.timed(packets, timeline.stamped), timeline, ticks[0]), timeline, ticks, sink)


def entered(
    frames: Iterator[tuple[int, av.VideoFrame]], timeline: Timeline, tick: int
) -> Iterator[tuple[int, av.VideoFrame]]:
    """`frames`, provided that decoding began at a true keyframe and in time for `tick`."""
    try:
        time, frame = next(frames)
    except (StopIteration, av.FFmpegError, Unreadable) as error:
        raise Misled from error
    if time > tick or not (time == timeline.first or frame.key_frame or frame.pict_type == PictureType.I):
        raise Misled
    return chain([(time, frame)], frames)


def fill(
    frames: Iterable[tuple[int, av.VideoFrame]], timeline: Timeline, ticks: list[int], sink: Sink
) -> None:
    """Hold each frame until the next one is due."""
    done, held = 0, None
    for time, frame in frames:
        due = bisect_right(ticks, time - 1)
        if held is not None and due > done:
            sink(held, slice(done, due))
            done = due
        if done == len(ticks):
            return
        held = frame
    if held is None:
        raise Unreadable("damaged", "no frame decodes")
    sink(held, slice(done, len(ticks)))
