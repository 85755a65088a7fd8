"""What a file's pictures are like, judged from a few small ones while all of it is decoded."""

import hashlib
from typing import NamedTuple

import numpy as np

from .read import verify
from .types import MediaFile, MediaInfo, Progress

_SAMPLES, _SIDE = 23, 48  # A prime count does not keep step with a motion that repeats.
_BLACK_LEVEL = 20  # Video's black is 16 where its range is tagged wrongly.
_NOISE_LEVELS = 8  # What compression changes in a still picture of this size.


class Looks(NamedTuple):
    info: MediaInfo
    is_black: bool
    is_frozen: bool
    """Whether it is a clip of several frames in which nothing moves."""
    pictures: str
    """A hash that is equal for identical pictures, in whatever container."""


def inspect(file: MediaFile, progress: Progress | None = None) -> Looks:
    """`verify`, with a look at the frames."""
    samples = np.empty((_SAMPLES, _SIDE, _SIDE, 3), np.uint8)
    info = verify(file, progress, samples)
    frames = round(info.duration * info.fps)
    is_frozen = frames > 1 and np.ptp(samples, axis=0).max() <= _NOISE_LEVELS
    pictures = hashlib.sha256(f"{info.width}x{info.height}x{frames}".encode() + samples.tobytes())
    return Looks(info, bool(samples.max() <= _BLACK_LEVEL), bool(is_frozen), pictures.hexdigest()[:32])
