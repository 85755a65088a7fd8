"""What a video's packets and first frame say about its timing and shape."""

import math
import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain, islice, pairwise
from typing import BinaryIO

import av
import numpy as np

from ..errors import Unreadable
from .picture import Orientation, check_size, shown_size
from .spans import Moments
from .stream import RAW_FORMATS, Packet, Stream, open_stream
from .structure import check_complete, is_fragmented_mp4
from .types import TIME_EPSILON, MediaInfo

REORDER_LIMIT = 16
"""No codec shows a frame after more than this many that were stored behind it."""

_SCAN_BYTES = 1 << 22  # Up to here, reading every packet of an MP4 file is as quick as seeking to its end.
_LONGEST_TAIL = 300  # Packets after the last keyframe that a survey will decode.
_FINE_TICK = Fraction(1, 5000)
_NEVER_ALL_ZEROS = ("h264", "hevc", "libdav1d", "vp9", "mpeg4")


@dataclass(frozen=True, slots=True)
class Timeline:
    """All that is remembered of a video between reads. Times are in ticks of the stream's time base."""

    info: MediaInfo
    aspect: Fraction
    """The width of a pixel over its height."""
    orientation: Orientation
    ticks_per_second: float
    first: int
    """The time of the first frame."""
    slack: float
    """Seconds by which a frame's timestamp may have been rounded up."""
    stamped: bool
    """Whether packets say when they are shown. If not, a frame takes the time at which it is decoded."""
    seekable: bool
    interlaced: bool
    moments: Moments | None = field(default=None, compare=False)
    """When each frame appears, if the survey was asked for that."""

    def tick(self, seconds: float) -> int:
        """The latest timestamp that a frame on screen `seconds` after the first can have."""
        return self.first + math.floor((seconds + self.slack) * self.ticks_per_second)


def survey(source: BinaryIO, with_moments: bool = False) -> Timeline:
    """Check that a video is whole and that its first frame decodes, and measure it."""
    check_complete(source)
    use_index = source.seek(0, 2) > _SCAN_BYTES and not is_fragmented_mp4(source)
    timeline = _survey(source, use_index, with_moments)
    return _survey(source, False, True) if with_moments and timeline.moments is None else timeline


def _survey(source: BinaryIO, use_index: bool, with_moments: bool) -> Timeline:
    size = source.seek(0, 2)
    with open_stream(source) as stream:
        index = stream.video.index_entries
        listed = len(index) if stream.format in ("mov", "avi") else 0
        if listed and index[listed - 1].pos + index[listed - 1].size > size:
            raise Unreadable("cut off", "the index lists frames beyond the end of the file")

        packets = stream.packets()
        head = list(islice(packets, REORDER_LIMIT))
        if not head:
            raise Unreadable("damaged", "it has no keyframe")
        stamped = _is_stamped(stream, head)
        scan = _Scan(stream, stamped)
        scan.add(head)
        first, frame = _first_frame(stream, head, scan.passing(packets), stamped)
        stream.codec.flush_buffers()
        if stamped and _is_misstamped(stream, head):
            stamped = False
            first, frame = _first_frame(stream, head, iter(()), stamped)
            stream.codec.flush_buffers()

        shown = None
        if use_index and stream.format == "mov" and listed > 4 * REORDER_LIMIT:
            shown = [entry.timestamp for entry in index if not entry.is_discard]
            stream.seek(shown[max(0, len(shown) - 2 * REORDER_LIMIT)])
            scan.add(stream.packets())
            count = len(shown)
        else:
            scan.add(packets)
            count = int((np.asarray(scan.ticks) >= first).sum()) if stamped else len(scan.ticks)
            if stream.format == "avi" and scan.packets < listed - _before_keyframe(stream):
                raise Unreadable("damaged", f"only {scan.packets} of its {listed} frames are there")
        scan.check_end()

        seconds = float((scan.end() - (first if stamped else scan.ticks[0])) * stream.time_base)
        aspect = stream.video.sample_aspect_ratio or stream.codec.sample_aspect_ratio or Fraction(1)
        orientation = _orientation(frame)
        width, height = shown_size(frame.width, frame.height, aspect, orientation)
        check_size(width, height)
        if seconds <= 0:
            raise Unreadable("damaged", "its timestamps run backwards")
        timeline = Timeline(
            MediaInfo(width, height, seconds, count / seconds),
            aspect,
            orientation,
            float(1 / stream.time_base),
            first,
            scan.slack(),
            stamped,
            # After a seek in MPEG-PS, FFmpeg can give a timestamp to the wrong frame.
            seekable=not stream.restamped and stream.format not in ("gif", "mpeg"),
            interlaced=frame.interlaced_frame,
        )
        if not with_moments:
            return timeline
        if stream.time_base < _FINE_TICK:  # A span starts at a frame, whose time a fine clock rounds too.
            timeline = replace(timeline, slack=max(timeline.slack, TIME_EPSILON + float(stream.time_base)))
        return replace(timeline, moments=_moments(stream, timeline, scan, shown))


def _moments(stream: Stream, timeline: Timeline, scan: "_Scan", index: list[int] | None) -> Moments | None:
    """From the scan, or from the decoding times in an MP4 `index`. None if those do not tell."""
    ticks = np.unique(np.asarray(scan.ticks if index is None else index))
    if index is not None:
        ticks += timeline.first - ticks[0]
        is_uneven = stream.codec.has_b_frames and np.ptp(np.diff(ticks)[1:]) > 0
        if is_uneven or ticks[-1] != max(scan.ticks):
            return None
    elif not timeline.stamped:  # The frames that the decoder holds back follow the last packet.
        held = np.arange(1, np.count_nonzero(ticks < timeline.first) + 1)
        ticks = np.concatenate([ticks, ticks[-1] + stream.step * held])
    moments = (
        np.concatenate([[0], ticks[ticks > timeline.first] - timeline.first]) / timeline.ticks_per_second
    )
    if timeline.slack > TIME_EPSILON and (rate := float(stream.video.guessed_rate or 0)):
        exact = np.round(moments * rate) / rate  # as they were before the container rounded them
        moments = np.unique(np.where(np.abs(exact - moments) < timeline.slack, exact, moments))
    return np.asarray(moments[moments < timeline.info.duration], np.float64)


def _is_stamped(stream: Stream, head: list[Packet]) -> bool:
    if stream.format in ("avi", "asf") and stream.codec.has_b_frames:
        return False  # They store no display times, and FFmpeg's guesses fail on B-frames.
    return head[0].pts is not None


def _is_misstamped(stream: Stream, head: list[Packet]) -> bool:
    """Whether a careless remux stamped B-frames in decoding order. The decoder must have seen a frame."""
    stamps = [packet.pts or 0 for packet in head]
    if not stream.codec.has_b_frames or stamps != sorted(stamps):
        return False
    shown = [frame.pts or 0 for frame in stream.decode(head)]
    stream.codec.flush_buffers()
    return shown != sorted(shown)


def _first_frame(
    stream: Stream, head: list[Packet], rest: Iterator[Packet], stamped: bool
) -> tuple[int, av.VideoFrame]:
    key = head[0].pts or 0
    if stamped and stream.format == "mov" and all((packet.pts or 0) > key for packet in head[1:]):
        for found in stream.timed(head[:1], stamped):  # The usual case needs only one packet decoded.
            return found
        stream.codec.flush_buffers()
    for found in stream.timed(chain(head, rest), stamped):
        return found
    raise Unreadable("damaged", "no frame decodes")


def _before_keyframe(stream: Stream) -> int:
    return next((at for at, entry in enumerate(stream.video.index_entries) if entry.is_keyframe), 0)


def _orientation(frame: av.VideoFrame) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # A point (x, y) goes to (ax + cy, bx + dy).
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)


class _Scan:
    """The times of the packets that have gone by."""

    def __init__(self, stream: Stream, stamped: bool) -> None:
        self._stream, self._stamped = stream, stamped
        self.ticks = array("q")
        self.packets = 0
        self._latest: tuple[int, int] | None = None  # The time and length of the frame shown last.
        self._last: Packet | None = None
        # Where no header promises a length, only decoding the last frames shows a cut.
        self._open_ended = stream.format in ("mpegts", "mpeg", *RAW_FORMATS)
        self._tail: list[Packet] = []

    def add(self, packets: Iterable[Packet]) -> None:
        for _ in self.passing(packets):
            pass

    def passing(self, packets: Iterable[Packet]) -> Iterator[Packet]:
        for packet in packets:
            self.packets, self._last = self.packets + 1, packet
            if self._open_ended and packet.is_keyframe:
                self._tail = [packet]
            elif 0 < len(self._tail) < _LONGEST_TAIL:
                self._tail.append(packet)
            tick = packet.pts if self._stamped else packet.dts
            if tick is None:
                tick = packet.dts if packet.pts is None else packet.pts
            if tick is not None and not packet.is_discard:
                self.ticks.append(tick)
                if self._latest is None or tick >= self._latest[0]:
                    self._latest = tick, packet.duration or 0
            yield packet

    def end(self) -> int:
        """When the last frame leaves the screen."""
        if self._latest is None:
            raise Unreadable("damaged", "it has no frame to show")
        tick, length = self._latest
        if length <= 0:
            before = max((other for other in self.ticks if other < tick), default=None)
            length = self._stream.step if before is None else tick - before
        return tick + length

    def slack(self) -> float:
        """Half a millisecond if a steady rate was rounded to milliseconds, as Matroska and FLV do."""
        steps = {after - before for before, after in pairwise(sorted(self.ticks[:REORDER_LIMIT])[:8])}
        rounded = bool(steps) and (max(steps) - min(steps)) * self._stream.time_base == Fraction(1, 1000)
        return TIME_EPSILON + (0.0005 if rounded else 0.0)

    def check_end(self) -> None:
        if self._last is None:
            return
        if self._last.is_corrupt:
            raise Unreadable("cut off", "the last frame is incomplete")
        if self._stream.codec.name in _NEVER_ALL_ZEROS and not bytes(self._last).strip(b"\0"):
            raise Unreadable("cut off", "the file ends in zeros where frames should be")
        try:
            for _ in self._stream.decode(self._tail):
                pass
        except (av.FFmpegError, Unreadable) as error:
            raise Unreadable("cut off", "the last frames do not decode") from error
