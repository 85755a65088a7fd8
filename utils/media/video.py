"""Reads clips from a video with PyAV."""

from collections.abc import Iterator
from typing import BinaryIO

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from ..errors import Unreadable
from .frames import select_frames
from .image import to_rgb
from .picture import Framing, Pixels, shown_size
from .stream import open_stream
from .timeline import Timeline
from .types import Crop

# Matrix tags that swscale refuses: "reserved", which counts as untagged, and BT.2020 constant luminance.
_NEAREST_MATRIX = {3: Colorspace.DEFAULT, 10: Colorspace.BT2020}


def read_video(
    source: BinaryIO, timeline: Timeline, ticks: list[int], size: tuple[int, int], crop: Crop
) -> Pixels:
    """The frames on screen at `ticks`, as [frames, height, width, 3]."""
    clip = np.empty((len(ticks), size[1], size[0], 3), np.uint8)
    converters: dict[tuple[int, int, str], _Converter] = {}  # Size and layout may change in mid-stream.

    def paint(frame: av.VideoFrame, positions: slice) -> None:
        kind = frame.width, frame.height, frame.format.name
        if kind not in converters:
            shown = shown_size(frame.width, frame.height, timeline.aspect, timeline.orientation)
            converters[kind] = _Converter(frame.format, Framing(shown, timeline.orientation, size, crop))
        converters[kind].convert(frame, clip[positions.start])
        clip[positions.start + 1 : positions.stop] = clip[positions.start]

    select_frames(source, timeline, ticks, paint)
    return clip


def decode_all(source: BinaryIO, timeline: Timeline) -> Iterator[int]:
    """Decode every frame in order, and yield its time."""
    with open_stream(source) as stream:
        for tick, _ in stream.timed(stream.packets(), timeline.stamped):
            yield tick


class _Converter:
    """Turns frames of one size and layout into upright, scaled and cropped RGB."""

    def __init__(self, layout: av.VideoFormat, framing: Framing) -> None:
        self._framing = framing
        self._has_alpha = layout.has_palette or any(component.is_alpha for component in layout.components)
        self._scaler, self._packer = VideoReformatter(), VideoReformatter()

    def convert(self, frame: av.VideoFrame, out: Pixels) -> None:
        """Fill `out` [height, width, 3]."""
        try:
            self._framing.cut(self._scaled(frame), out)
        except av.FFmpegError as error:
            detail = f"{frame.format.name} with colour matrix {frame.colorspace} cannot be converted to RGB"
            raise Unreadable("unsupported", detail) from error

    def _scaled(self, frame: av.VideoFrame) -> Pixels:
        size = self._framing.scaled
        if self._has_alpha:
            rgba = frame.to_ndarray(format="rgba", threads=1)
            if rgba[..., 3].min() < 255:
                return np.asarray(to_rgb(Image.fromarray(rgba)).resize(size, Image.Resampling.BILINEAR))
        # swscale scales to planar RGB with full colour resolution, and four times as fast as to packed RGB.
        layout = "rgb24" if size == (frame.width, frame.height) else "gbrp"
        matrix = _NEAREST_MATRIX.get(frame.colorspace)
        rgb = self._scaler.reformat(
            frame, *size, layout, src_colorspace=matrix, interpolation=Interpolation.BILINEAR, threads=1
        )
        return np.asarray(self._packer.reformat(rgb, format="rgb24", threads=1).to_ndarray(), np.uint8)
