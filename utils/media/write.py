"""Writes videos, GIFs and images. A file appears under its name only once it is complete."""

import math
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import imageio.v3 as iio
import numpy as np
from av.video.reformatter import (
    ColorPrimaries,
    ColorRange,
    Colorspace,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)

from ..errors import UserError
from ..files import replacing
from .picture import Pixels
from .types import HEIF_SUFFIXES, IMAGE_SUFFIXES

_WRITTEN_SUFFIXES = IMAGE_SUFFIXES - HEIF_SUFFIXES
_BT709_MATRIX = 1
_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
_SHORTEST_GIF_DELAY = 2  # In hundredths of a second. Browsers slow anything shorter down to 10.


def write_video(path: str | os.PathLike[str], frames: Pixels, fps: float) -> None:
    """Write uint8 RGB `frames` [frames, height, width, 3] as H.264 in MP4, tagged BT.709.

    H.264 cannot hold an odd width or height in 4:2:0, so such a video is 4:4:4, which some browsers refuse.
    """
    write_frames(path, _checked(frames, "frames, height, width, 3"), fps)


def write_frames(path: str | os.PathLike[str], frames: Iterable[Pixels], fps: float) -> None:
    """`write_video` for frames [height, width, 3] of one size that come one at a time."""
    rate, rest = _rate(fps), iter(frames)
    if (first := next(rest, None)) is None:
        raise UserError(f"{path}: a video needs at least one frame.")
    height, width = _checked(first, "height, width, 3").shape[:2]
    layout = "yuv444p" if width % 2 or height % 2 else "yuv420p"
    reformatter = VideoReformatter()
    with (
        _replacing(path) as temporary,
        av.open(str(temporary), "w", "mp4", options={"movflags": "+faststart", "fflags": "+bitexact"}) as out,
    ):
        # x264's output depends on its thread count and, unless told otherwise, on the processor.
        options = {"crf": "14", "x264-params": "cpu-independent=1"}
        stream = out.add_stream("libx264", rate, options)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt, codec.thread_count = width, height, layout, 1
        codec.colorspace, codec.color_range = _BT709_MATRIX, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        for index, pixels in enumerate(chain([first], rest)):
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24"),
                format=layout,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=_EXACT,
                threads=1,
            )
            frame.pts, frame.time_base = index, 1 / rate
            out.mux(stream.encode(frame))
        out.mux(stream.encode(None))


def write_gif(path: str | os.PathLike[str], frames: Pixels, fps: float) -> None:
    """Write uint8 RGB `frames` [frames, height, width, 3] as a looping GIF, of at most 50 fps."""
    frames = _checked(frames, "frames, height, width, 3")
    # Delays are whole hundredths of a second. Rounding the times, not the delays, keeps the total right.
    step = max(float(100 / _rate(fps)), _SHORTEST_GIF_DELAY)
    delays = np.diff(np.round(np.arange(len(frames) + 1) * step)).astype(int) * 10
    duration = delays.tolist() if len(frames) > 1 else int(delays[0])
    with _replacing(path) as temporary:
        iio.imwrite(
            temporary, frames, plugin="pillow", extension=".gif", is_batch=True, duration=duration, loop=0
        )


def write_image(path: str | os.PathLike[str], frame: Pixels) -> None:
    """Write a uint8 RGB `frame` [height, width, 3] in the format that the suffix names."""
    frame = _checked(frame, "height, width, 3")
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITTEN_SUFFIXES:
        raise UserError(f"{path}: an image's name must end in one of {', '.join(sorted(_WRITTEN_SUFFIXES))}.")
    options: dict[str, Any] = {} if suffix in (".png", ".bmp", ".tif", ".tiff") else {"quality": 95}
    with _replacing(path) as temporary:
        iio.imwrite(temporary, frame, plugin="pillow", extension=suffix, is_batch=False, **options)


def _checked(pixels: Pixels, axes: str) -> Pixels:
    pixels = np.asarray(pixels)
    if (
        pixels.dtype != np.uint8
        or pixels.ndim != len(axes.split())
        or pixels.shape[-1] != 3
        or not pixels.size
    ):
        raise UserError(f"Expected uint8 pixels [{axes}], but got {pixels.dtype} {list(pixels.shape)}.")
    return pixels


def _rate(fps: float) -> Fraction:
    if not 0.001 <= fps < math.inf:
        raise UserError(f"fps must be a number of at least 0.001, not {fps!r}.")
    return Fraction(float(fps)).limit_denominator(1001)


def _replacing(path: str | os.PathLike[str]) -> AbstractContextManager[Path]:
    target = Path(path).absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    return replacing(target)
