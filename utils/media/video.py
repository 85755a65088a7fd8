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
from .timeline import Timeline, timed
from .types import Crop

# Matrix tags that swscale refuses: "reserved", which counts as untagged, and BT.2020 constant luminance.
_NEAREST_MATRIX = {3: Colorspace.DEFAULT, 10: Colorspace.BT2020}


def read_video(
    source: BinaryIO,
    timeline: Timeline,
    ticks: list[int],
    size: tuple[int, int],
    crop: Crop,
) -> Pixels:
    """The frames on screen at `ticks`, as [frames, height, width, 3]."""
    clip = np.empty((len(ticks), size[1], size[0], 3), np.uint8)
    reformatter = VideoReformatter()
    framings: dict[tuple[int, int], Framing] = {}  # The size may change in mid-stream.

    def paint(frame: av.VideoFrame, positions: slice) -> None:
        stored = frame.width, frame.height
        if stored not in framings:
            shown = shown_size(*stored, timeline.aspect, timeline.orientation)
            framings[stored] = Framing(shown, timeline.orientation, size, crop)
        framing = framings[stored]
        framing.cut(_convert(reformatter, frame, framing.scaled), clip[positions.start])
        clip[positions.start + 1 : positions.stop] = clip[positions.start]

    select_frames(source, timeline, ticks, paint)
    return clip


def decode_all(source: BinaryIO, timeline: Timeline) -> Iterator[int]:
    """Decode every frame in order, and yield its time."""
    with open_stream(source) as stream:
        for tick, _ in timed(stream, stream.packets(), timeline.stamped):
            yield tick


def _convert(reformatter: VideoReformatter, frame: av.VideoFrame, size: tuple[int, int]) -> Pixels:
    """A frame as RGB [height, width, 3], scaled in the same pass."""
    layout = frame.format
    if layout.has_palette or any(component.is_alpha for component in layout.components):
        rgba = frame.to_ndarray(format="rgba", threads=1)
        if rgba[..., 3].min() < 255:
            return np.asarray(to_rgb(Image.fromarray(rgba)).resize(size, Image.Resampling.BILINEAR))
    # Scaling would otherwise halve the colour resolution across, and darken the picture by a level.
    flags = Interpolation.BILINEAR
    if size != (frame.width, frame.height):
        flags |= Interpolation.FULL_CHR_H_INT
    try:
        rgb = reformatter.reformat(
            frame,
            *size,
            "rgb24",
            src_colorspace=_NEAREST_MATRIX.get(frame.colorspace),
            interpolation=flags,
            threads=1,
        )
    except av.FFmpegError as error:
        detail = f"{layout.name} with colour matrix {frame.colorspace} cannot be converted to RGB"
        raise Unreadable("unsupported", detail) from error
    return np.asarray(rgb.to_ndarray(), np.uint8)
