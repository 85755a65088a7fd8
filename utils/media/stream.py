"""An open video stream: its packets and its decoder, with FFmpeg's errors as `Unreadable`."""

import os
from bisect import bisect_right, insort
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from typing import Any, BinaryIO, TypeAlias, cast

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

from ..errors import Unreadable
from .picture import MAX_PIXELS, check_size
from .structure import is_mp4

Packet: TypeAlias = "av.Packet[Any]"

RAW_FORMATS = ("h264", "hevc", "m4v", "mpegvideo", "obu")
# Only formats that hold their own pictures. Playlists, concat scripts and rendered text are left out.
_FORMATS = (
    *("mov", "matroska", "avi", "mpegts", "mpeg", "gif", "flv", "live_flv", "asf", "ogg"),
    *("mxf", "nut", "ivf", "dv", "rm", "yuv4mpegpipe", *RAW_FORMATS),
)
_NOT_FOOTAGE = Disposition.attached_pic | Disposition.timed_thumbnails
# These decoders pass over damage in silence unless told to stop. The others mark the frames that they patch.
_SILENT_DECODERS = ("hevc", "mjpeg", "prores")
_LONGEST_GAP_SECONDS = 10
# Sound packets that give no picture are tiny "repeat" marks, or few in a row: second fields, hidden frames.
_REPEAT_BYTES, _MOST_PICTURELESS = 32, 8
_FLAG_LEAD = 3  # FFmpeg flags a loss on one of this many packets up to the gap.


class Stream:
    """The first video stream of a container. Times are in ticks of `time_base` seconds."""

    def __init__(self, container: InputContainer) -> None:
        footage = [stream for stream in container.streams.video if not stream.disposition & _NOT_FOOTAGE]
        if not footage:
            raise Unreadable("not a video", "it has no video stream")
        self.container, self.video = container, footage[0]
        self.codec = self.video.codec_context
        if self.codec is None:
            raise Unreadable("unsupported", "FFmpeg has no decoder for its codec")
        check_size(self.codec.width, self.codec.height)
        for other in container.streams:
            if other.index != self.video.index:
                other.discard = Discard.all
        self.codec.thread_count = 1
        self.codec.options = {"max_pixels": str(MAX_PIXELS)}
        if self.codec.name in _SILENT_DECODERS:
            self.codec.options["err_detect"] = "explode"
        self.format = container.format.name.split(",")[0]
        self.time_base = self.video.time_base or Fraction(1, 25)
        self.step = max(1, round(1 / (self.video.guessed_rate or 25) / self.time_base))
        """The nominal length of a frame, for where timestamps are lacking."""
        self.restamped = False
        """Whether `packets` has made up timestamps, which a seek would not find."""

    def packets(self) -> Iterator[Packet]:
        """Packets in decoding order, from the next keyframe on. Jumps of a broadcast clock are closed."""
        may_jump = self.format in ("mpegts", "mpeg")
        longest_gap = _LONGEST_GAP_SECONDS / self.time_base
        started, suspect, shift, last, length = False, 0, 0, None, self.step
        for packet in self._demux():
            started = started or packet.is_keyframe
            if not (started and packet.size):
                continue
            if self.format in RAW_FORMATS or (packet.dts is None and packet.pts is None):
                packet.pts, packet.dts = None, 0 if last is None else last + length
                self.restamped = True
            elif may_jump and packet.dts is not None:
                if last is not None and not -length <= packet.dts + shift - last <= longest_gap:
                    shift, self.restamped = last + length - packet.dts, True
                packet.dts += shift
                # Joined segments are flagged too, but leave no gap.
                suspect = _FLAG_LEAD if packet.is_corrupt else max(0, suspect - 1)
                if suspect and last is not None and packet.dts - last > 1.5 * length:
                    raise Unreadable("damaged", "frames were lost in transmission")
                packet.pts = None if packet.pts is None else packet.pts + shift
            last, length = packet.pts if packet.dts is None else packet.dts, packet.duration or self.step
            yield packet

    def _demux(self) -> Iterator[Packet]:
        # PyAV's generator leaks its read buffer if it is dropped without being closed.
        with closing(cast(Generator[Packet, None, None], self.container.demux(self.video))) as packets:
            for packet in packets:
                if not packet.size and packet.pts is None and packet.dts is None:
                    return  # The end mark. Past it, PyAV can trip over streams that began in mid-file.
                yield packet

    def seek(self, tick: int) -> None:
        """Move to about `tick`. Containers differ in which side of it they land on."""
        self.container.seek(tick, stream=self.video)

    def decode(self, packets: Iterable[Packet]) -> Iterator[av.VideoFrame]:
        """The frames of `packets` in the order they are shown, down to the last that the decoder holds."""
        for packet in packets:
            yield from self._checked(self.codec.decode(packet))
        yield from self._checked(self.codec.decode(None))

    def timed(self, packets: Iterable[Packet], stamped: bool) -> Iterator[tuple[int, av.VideoFrame]]:
        """`decode`, with each frame's time: its display time if `stamped`, else the decoding time."""
        awaited: list[int] = []

        def noted() -> Iterator[Packet]:
            for packet in packets:
                if (
                    stamped
                    and packet.pts is not None
                    and packet.size > _REPEAT_BYTES
                    and not packet.is_discard
                ):
                    insort(awaited, packet.pts)
                yield packet

        def settle(count: int) -> None:
            if last is not None and count > _MOST_PICTURELESS:
                raise Unreadable("damaged", "a run of frames gives no picture")
            del awaited[:count]

        last: int | None = None
        for frame in self.decode(noted()):
            tick = frame.pts if stamped else frame.dts
            if tick is None:  # Such as the frames that the decoder still held at the end.
                tick = (frame.pts or 0) if last is None else last + self.step
            settle(bisect_right(awaited, tick))
            if last is None or tick >= last:
                last = tick
                yield tick, frame
        settle(len(awaited))

    @staticmethod
    def _checked(frames: list[av.VideoFrame]) -> list[av.VideoFrame]:
        if any(frame.is_corrupt for frame in frames):
            raise Unreadable("damaged", "a frame does not decode in full")
        return frames


@contextmanager
def open_stream(source: BinaryIO) -> Iterator[Stream]:
    """Open `source` from its start. FFmpeg's errors inside the block become `Unreadable`."""
    source.seek(0)
    mp4 = is_mp4(source.read(8))
    source.seek(0)
    options = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "none"}
    if mp4:  # Its header says all that is needed, so FFmpeg is kept from decoding frames to find out.
        options["codec_whitelist"] = "none"
    try:
        container = av.open(
            _Nameless(source), "r", "mov" if mp4 else None, options=options, metadata_errors="ignore"
        )
    except av.FFmpegError as error:
        if mp4:
            raise Unreadable("damaged", "the MP4 header cannot be read") from error
        raise Unreadable("not a video", "its content is no known video or image format") from error
    try:
        with container:
            yield Stream(container)
    except av.FFmpegError as error:
        raise Unreadable("damaged", f"FFmpeg reports: {error.strerror}") from error


class _Nameless:
    """A file without its name, so that FFmpeg judges by content and has no folder to look into."""

    def __init__(self, source: BinaryIO) -> None:
        self.read, self.tell, self._source = source.read, source.tell, source

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._source.seek(offset, whence)
        except (OSError, ValueError):  # A bad header asked for it. FFmpeg expects a return code.
            return -1
