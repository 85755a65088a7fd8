"""Checks that a container holds all that its headers promise.

FFmpeg plays what there is of a cut-off file, and steps over holes, without an error. To a reader that looks
like a short or a frozen clip, so the framing of each common container is checked here.
"""

import os
import struct
from typing import BinaryIO

from ..errors import Unreadable
from .picture import check_size

_MP4_FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"free", b"skip", b"wide", b"pnot")
_EBML_SEGMENT, _EBML_CLUSTER = 0x18538067, 0x1F43B675
_MXF_KEY = b"\x06\x0e\x2b\x34"
_TRAILER_BYTES = 1 << 16
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def is_mp4(head: bytes) -> bool:
    """Whether a file that begins so is MP4, QuickTime or one of their kin."""
    return head[4:8] in _MP4_FIRST_BOXES


def check_complete(source: BinaryIO) -> None:
    """Raise `Unreadable` if the file ends early, or has a hole in its framing."""
    size = source.seek(0, os.SEEK_END)
    head = _read(source, 0, 1024)
    if is_mp4(head):
        _check_mp4(source, size)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        _check_matroska(source, size)
    elif head.startswith(b"RIFF"):
        _check_riff(source, size)
    elif head.startswith(b"GIF8"):
        _check_gif(source, size)
    elif head.startswith(b"FLV"):
        _check_flv(source, size)
    elif head.startswith(b"OggS"):
        _check_ogg(source, size)
    elif head.startswith(b"\0\0\x01\xba"):
        _check_program_stream(source, size)
    elif head.startswith(b"\x30\x26\xb2\x75"):
        _check_asf(source, size)
    elif head.startswith(_MXF_KEY):
        _check_mxf(source, size)
    else:
        for first, length in ((0, 188), (4, 192)):  # MPEG-TS and M2TS.
            if head[first::length][:4] == b"GGGG":
                starts = range(first, size, length)
                _check_marks(source, starts)
                if _read(source, starts[-1], 1) == b"G":
                    _require(size + -size % length, size)
                break


def is_fragmented_mp4(source: BinaryIO) -> bool:
    """Whether an MP4 file's index is spread over fragments, so that its header lists only some frames."""
    size = source.seek(0, os.SEEK_END)
    return b"moof" in _mp4_boxes(source, size)


def _read(source: BinaryIO, position: int, count: int) -> bytes:
    source.seek(min(position, 1 << 62))  # Garbage can claim any length.
    return source.read(count)


def _require(promised: int, size: int) -> None:
    if promised > size:
        raise Unreadable("cut off", f"the file has {size:,} bytes of at least {promised:,}")


def _hole(position: int) -> Unreadable:
    return Unreadable("damaged", f"there is a hole at byte {position:,}")


def _mp4_boxes(source: BinaryIO, size: int) -> dict[bytes, int]:
    """Where the last top-level box of each type ends."""
    ends, position = {}, 0
    while position + 8 <= size:
        header = _read(source, position, 16)
        length = int.from_bytes(header[:4])
        if length == 1:
            length = int.from_bytes(header[8:])
        position = position + length if length >= 8 else size  # Zero means "to the end".
        ends[header[4:8]] = position
    return ends


def _check_mp4(source: BinaryIO, size: int) -> None:
    ends = _mp4_boxes(source, size)
    # Other boxes may overrun: cameras and editors append all kinds of trailers.
    _require(max(ends.get(name, 0) for name in (b"moov", b"moof", b"mdat")), size)
    if b"moov" not in ends and b"meta" not in ends:
        raise Unreadable("cut off", "the MP4 index (moov) is missing")
    if ends.get(b"moof", 0) > ends.get(b"mdat", 0):
        raise Unreadable("cut off", "the last fragment has no data")


def _check_matroska(source: BinaryIO, size: int) -> None:
    position, segment_end = 0, None
    while position < (segment_end or size):
        header = _read(source, position, 12).ljust(12, b"\x80")
        name_length = 9 - header[0].bit_length()
        size_length = 9 - header[name_length].bit_length()
        if name_length > 4 or size_length > 8:
            raise _hole(position)
        name = int.from_bytes(header[:name_length])
        unknown = (1 << 7 * size_length) - 1
        length = int.from_bytes(header[name_length : name_length + size_length]) & unknown
        body = position + name_length + size_length
        end = body if length == unknown else body + length  # Live recordings leave lengths open.
        if segment_end is not None and end > segment_end:
            raise _hole(position)
        _require(end, size)
        if name == _EBML_SEGMENT and end > body:
            segment_end = end
        position = body if name in (_EBML_SEGMENT, _EBML_CLUSTER) else end


def _check_riff(source: BinaryIO, size: int) -> None:
    position = 0
    while (header := _read(source, position, 8)).startswith(b"RIFF"):
        length = int.from_bytes(header[4:], "little")
        if length == 0xFFFFFFFF:  # Written to a pipe.
            return
        _require(position + length, size)  # Some writers count the 8 bytes of this header in.
        position += 8 + length + length % 2


def _check_gif(source: BinaryIO, size: int) -> None:
    def palette(at: int) -> int:
        flags = int.from_bytes(_read(source, at, 1))
        return 3 * (2 << (flags & 7)) if flags & 0x80 else 0

    check_size(*struct.unpack("<HH", _read(source, 6, 4).ljust(4, b"\0")))
    position = 13 + palette(10)
    while (marker := _read(source, position, 1)) in (b"!", b","):
        position += 2 if marker == b"!" else 11 + palette(position + 9)
        while length := int.from_bytes(_read(source, position, 1)):
            position += 1 + length
        position += 1
    _require(position, size)
    if marker not in (b";", b"") and size - position > 16:
        raise _hole(position)


def _check_flv(source: BinaryIO, size: int) -> None:
    position = int.from_bytes(_read(source, 5, 4)) + 4
    while position < size:
        header = _read(source, position, 4)
        if header[0] & 0x1F not in (8, 9, 15, 18):  # Audio, video and two kinds of script.
            last = size - 4 - int.from_bytes(_read(source, size - 4, 4))  # Each tag ends with its length.
            if size - position > _TRAILER_BYTES or position < last < size - 4:
                raise _hole(position)
            return
        _require(position + 11 + int.from_bytes(header[1:]), size)
        position += 15 + int.from_bytes(header[1:])


def _check_ogg(source: BinaryIO, size: int) -> None:
    position = 0
    while (header := _read(source, position, 282)).startswith(b"OggS"):
        segments = int.from_bytes(header[26:27])
        position += 27 + segments + sum(header[27 : 27 + segments])
    _check_rest(source, position, size, b"OggS")


def _check_program_stream(source: BinaryIO, size: int) -> None:
    position = 0
    while True:
        header = _read(source, position, 64)
        padding = header.find(b"\0\0\x01")  # Video CDs leave 20 zeros between packs.
        if not 0 <= padding <= 32 or any(header[:padding]):
            break
        header = header[padding:].ljust(14, b"\0")
        if header[3] == 0xBA:  # A pack header, of MPEG-2 or MPEG-1.
            length = 14 + (header[13] & 7) if header[4] & 0x40 else 12
        else:
            length = 6 + int.from_bytes(header[4:6]) if header[3] > 0xBA else 4
        position += padding + length
    _check_rest(source, position, size, b"\0\0\x01\xe0")


def _check_mxf(source: BinaryIO, size: int) -> None:
    position = 0
    while (header := _read(source, position, 25)).startswith(_MXF_KEY):
        length = int.from_bytes(header[16:17])
        extra = length & 0x7F if length & 0x80 else 0
        position += 17 + extra + (int.from_bytes(header[17 : 17 + extra]) if extra else length)
    _check_rest(source, position, size, _MXF_KEY)


def _check_rest(source: BinaryIO, position: int, size: int, mark: bytes) -> None:
    """A walk stopped at `position`. What follows is a harmless trailer, unless the stream goes on in it."""
    _require(position, size)
    if size - position > _TRAILER_BYTES or mark in _read(source, position, _TRAILER_BYTES):
        raise _hole(position)


def _check_asf(source: BinaryIO, size: int) -> None:
    header = _read(source, 0, 1 << 16)
    at = header.find(_ASF_FILE_PROPERTIES)
    if at < 0 or int.from_bytes(header[at + 88 : at + 89]) & 1:  # A broadcast declares no lengths.
        return
    promised, count, length = (
        int.from_bytes(header[at + start : at + stop], "little")
        for start, stop in ((40, 48), (56, 64), (92, 96))
    )
    _require(promised, size)
    first = int.from_bytes(header[16:24], "little") + 50
    if length and first < size and _read(source, first, 1) == b"\x82":
        _check_marks(source, range(first, min(size, first + count * length), length))


def _check_marks(source: BinaryIO, positions: range) -> None:
    """Packets of one length all begin with the same byte."""
    mark = _read(source, positions.start, 1)
    batch = max(1, (1 << 20) // positions.step)
    for start in positions[::batch]:
        marks = _read(source, start, min(batch * positions.step, positions.stop - start))[:: positions.step]
        if rest := marks.lstrip(mark):
            position = start + (len(marks) - len(rest)) * positions.step
            if positions.stop - position > _TRAILER_BYTES or rest.endswith(mark):
                raise _hole(position)
            return
