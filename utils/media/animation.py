"""Tells an animated PNG, WebP or AVIF from a still one, by its first bytes."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress
from typing import BinaryIO

import numpy as np

from ..errors import Unreadable
from ..storage.threads import overlapped
from .types import MediaFile

SUFFIXES = (".png", ".webp", ".avif")
"""Those of images that may be animated."""

_MOST_ASKED, _MOST_ASKED_REMOTELY = 2000, 200
_MOST_CHUNKS = 256  # Only a few chunks of metadata come before the pixels.


def is_animated(file: MediaFile) -> bool:
    """Whether an image has several frames. One that cannot be opened has not: reading it says why."""
    try:
        if not file.is_remote:
            with file.open() as source:
                return has_animation(source)
        objects = file.connected().objects
        assert objects is not None
        look = partial(has_animation, start=file.offset)
        return objects.extract(file.path, f"animated at {file.offset}", lambda s: bytes([look(s)])) == b"\1"
    except (Unreadable, OSError):
        return False


def animated_among(count: int, file_at: Callable[[int], MediaFile]) -> list[int]:
    """Which of `count` files are animated. Of very many, all are opened only if one in a sample is."""
    if not count:
        return []
    is_remote = file_at(0).is_remote

    def among(numbers: Iterable[int]) -> list[int]:
        numbers = list(numbers)
        files = map(file_at, numbers)
        return list(
            compress(numbers, overlapped(is_animated, files) if is_remote else map(is_animated, files))
        )

    most = _MOST_ASKED_REMOTELY if is_remote else _MOST_ASKED
    if count > most and not among(np.linspace(0, count - 1, most).astype(int).tolist()):
        return []
    return among(range(count))


def has_animation(source: BinaryIO, start: int = 0) -> bool:
    """Whether the image whose bytes begin at `start` declares an animation."""

    def read(position: int, count: int) -> bytes:
        source.seek(start + position)
        return source.read(count)

    head = read(0, 64)
    if head.startswith(b"\x89PNG"):
        position = 8
        for _ in range(_MOST_CHUNKS):
            chunk = read(position, 12)
            if chunk[4:8] in (b"acTL", b"IDAT", b""):
                return chunk[4:8] == b"acTL" and int.from_bytes(chunk[8:]) > 1
            position += 12 + int.from_bytes(chunk[:4])
    elif head[8:16] == b"WEBPVP8X" and int.from_bytes(head[20:21]) & 2:
        position, frames = 12, 0
        for _ in range(_MOST_CHUNKS):
            chunk, end = read(position, 8), 8 + int.from_bytes(head[4:8], "little")
            frames += position < end and chunk[:4] == b"ANMF"
            if frames > 1 or position >= end or not chunk:
                return frames > 1
            length = int.from_bytes(chunk[4:], "little")
            position += 8 + length + length % 2
    return head[4:12] == b"ftypavis" or (head[4:12] == b"ftypavif" and b"avis" in head[: head[3]])
