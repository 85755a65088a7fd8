"""Checks that a container holds all that its headers promise.

FFmpeg plays what there is of a cut-off file, and steps over holes, without an error. To a reader that looks
like a short or a frozen clip, so the framing of each common container is checked here.
"""

import os
from collections.abc import Callable
from typing import BinaryIO

from ..errors import Unreadable

_MP4_FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"free", b"skip", b"wide", b"pnot")
_EBML_SEGMENT, _EBML_CLUSTER = 0x18538067, 0x1F43B675
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def is_mp4(head: bytes) -> bool:
    """Whether a file that begins so is MP4, QuickTime or one of their kin."""
    return head[4:8] in _MP4_FIRST_BOXES


def check_complete(source: BinaryIO, progress: Callable[[], object]) -> None:
    """Raise `Unreadable` if the file ends early, or has a hole in its framing."""
    size = source.seek(0, os.SEEK_END)
    head = _read(source, 0, 1024)
    if is_mp4(head):
        _check_mp4(source, size)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        _check_matroska(source, size, progress)
    elif head.startswith(b"RIFF"):
        _check_avi(source, size)
    elif head.startswith(b"GIF8"):
        _check_gif(source, size)
    elif head.startswith(b"FLV"):
        _check_flv(source, size)
    elif head.startswith(b"OggS"):
        _check_ogg(source, size)
    elif head.startswith(b"\0\0\x01\xba"):
        _check_program_stream(source, size, progress)
    elif head.startswith(b"\x30\x26\xb2\x75"):
        header = _read(source, 0, 1 << 16)
        if (at := header.find(_ASF_FILE_PROPERTIES)) >= 0:
            _require(int.from_bytes(header[at + 40 : at + 48], "little"), size)
    else:
        for first, length in ((0, 188), (4, 192)):  # MPEG-TS and M2TS: packets of one length.
            if head[first::length][:4] == b"GGGG":
                _require(size + -size % length, size)


def is_fragmented_mp4(source: BinaryIO) -> bool:
    """Whether an MP4 file's index is spread over fragments, so that its header lists only some frames."""
    size = source.seek(0, os.SEEK_END)
    return b"moof" in _mp4_boxes(source, size)


def _read(source: BinaryIO, position: int, count: int) -> bytes:
    source.seek(position)
    return source.read(count)


def _require(promised: int, size: int) -> None:
    if promised > size:
        raise Unreadable("cut off", f"the file has {size:,} bytes of at least {promised:,}")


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


def _check_matroska(source: BinaryIO, size: int, progress: Callable[[], object]) -> None:
    position, segment_end = 0, None
    while position < (segment_end or size):
        progress()
        header = _read(source, position, 12).ljust(12, b"\x80")
        name_length = 9 - header[0].bit_length()
        size_length = 9 - header[name_length].bit_length()
        if name_length > 4 or size_length > 8:
            raise Unreadable("damaged", f"there is a hole at byte {position:,}")
        name = int.from_bytes(header[:name_length])
        unknown = (1 << 7 * size_length) - 1
        length = int.from_bytes(header[name_length : name_length + size_length]) & unknown
        body = position + name_length + size_length
        end = body if length == unknown else body + length  # Live recordings leave lengths open.
        if segment_end is not None and end > segment_end:
            raise Unreadable("damaged", f"there is a hole at byte {position:,}")
        _require(end, size)
        if name == _EBML_SEGMENT and end > body:
            segment_end = end
        position = body if name in (_EBML_SEGMENT, _EBML_CLUSTER) else end


def _check_avi(source: BinaryIO, size: int) -> None:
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

    position = 13 + palette(10)
    while (marker := _read(source, position, 1)) in (b"!", b","):
        position += 2 if marker == b"!" else 11 + palette(position + 9)
        while length := int.from_bytes(_read(source, position, 1)):
            position += 1 + length
        position += 1
    _require(position, size)
    if marker not in (b";", b"") and size - position > 16:
        raise Unreadable("damaged", f"there is a hole at byte {position:,}")


def _check_flv(source: BinaryIO, size: int) -> None:
    position = int.from_bytes(_read(source, 5, 4)) + 4
    while position < size:
        header = _read(source, position, 4)
        if header[0] & 0x1F not in (8, 9, 15, 18):  # Audio, video and two kinds of script.
            raise Unreadable("damaged", f"there is a hole at byte {position:,}")
        _require(position + 11 + int.from_bytes(header[1:]), size)
        position += 15 + int.from_bytes(header[1:])


def _check_ogg(source: BinaryIO, size: int) -> None:
    tail = _read(source, max(0, size - (1 << 16)), 1 << 16)
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    segments = int.from_bytes(page[26:27])
    _require(size - len(page) + 27 + segments + sum(page[27 : 27 + segments]), size)


def _check_program_stream(source: BinaryIO, size: int, progress: Callable[[], object]) -> None:
    position = 0
    while (header := _read(source, position, 14)).startswith(b"\0\0\x01") and len(header) >= 6:
        progress()
        if header[3] == 0xBA:  # A pack header, of MPEG-2 or MPEG-1.
            position += 14 + (header[-1] & 7) if header[4] & 0x40 else 12
        elif header[3] > 0xBA:
            position += 6 + int.from_bytes(header[4:6])
        else:
            return
    _require(position, size)
