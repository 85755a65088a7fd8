"""Reads clips from a video with PyAV."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import ColorPrimaries, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from ..errors import Unreadable
from .colour import colour_map
from .frames import Sink, select_frames
from .image import to_rgb
from .picture import Framing, Pixels, shown_size
from .spans import Span
from .stream import open_stream
from .sweep import frames_from
from .timeline import Timeline
from .types import Box, Crop, Progress

# Matrix tags that swscale refuses: "reserved", which counts as untagged, and BT.2020 constant luminance.
_NEAREST_MATRIX = {3: Colorspace.DEFAULT, 10: Colorspace.BT2020}
_UNTAGGED = 2


def read_video(
    source: BinaryIO,
    timeline: Timeline,
    ticks: list[int],
    size: tuple[int, int],
    crop: Crop,
    box: Box | None = None,
) -> Pixels:
    """The frames on screen at `ticks`, as [frames, height, width, 3]."""
    clip = np.empty((len(ticks), size[1], size[0], 3), np.uint8)
    select_frames(source, timeline, ticks, Painter(timeline, size, crop, box).into(clip))
    return clip


def has_other_colours(source: BinaryIO) -> bool:
    """Whether a video is HDR or has wide primaries, by its first frame."""
    with open_stream(source) as stream:
        frame = next(stream.decode(stream.packets()), None)
        return frame is not None and colour_map(frame.color_trc, frame.color_primaries) is not None


def decode_span(
    source: BinaryIO, timeline: Timeline, span: Span, progress: Progress | None
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Each frame with its time, from the keyframe before the span to its last frame."""
    last = timeline.first + (span.last - timeline.slack) * timeline.ticks_per_second
    first = timeline.tick(span.start) if span.start else timeline.first
    with closing(frames_from(source, timeline, first)) as frames:
        for tick, frame in frames:
            if progress is not None:  # A few bytes may hold many frames.
                progress()
            yield tick, frame
            if tick >= last:
                return


class Painter:
    """Turns a video's frames into RGB pictures of one `size`. Their own may change in mid-stream."""

    def __init__(
        self,
        timeline: Timeline,
        size: tuple[int, int],
        crop: Crop = Crop(),  # noqa: B008 (it is frozen)
        box: Box | None = None,
    ) -> None:
        self._timeline, self._size, self._crop, self._box = timeline, size, crop, box
        self._converters: dict[tuple[int, int, str], Converter] = {}

    def paint(self, frame: av.VideoFrame, out: Pixels) -> None:
        """Fill `out` [height, width, 3]."""
        kind, timeline = (frame.width, frame.height, frame.format.name), self._timeline
        if kind not in self._converters:
            shown = shown_size(frame.width, frame.height, timeline.aspect, timeline.orientation)
            if self._box is not None:  # It is given in the pixels of the first frame.
                shown = timeline.info.width, timeline.info.height
            framing = Framing(shown, timeline.orientation, self._size, self._crop, self._box)
            self._converters[kind] = Converter(frame.format, framing)
        self._converters[kind].convert(frame, out)

    def into(self, clip: Pixels) -> Sink:
        """What paints frames at their positions in `clip` [frames, height, width, 3]."""

        def sink(frame: av.VideoFrame, positions: slice) -> None:
            self.paint(frame, clip[positions.start])
            clip[positions.start + 1 : positions.stop] = clip[positions.start]

        return sink


class Converter:
    """Turns frames of one size and layout into upright, scaled and cropped RGB, with SDR colours."""

    def __init__(self, layout: av.VideoFormat, framing: Framing) -> None:
        self._framing = framing
        self._has_alpha = layout.has_palette or any(component.is_alpha for component in layout.components)
        self._scaler, self._packer = VideoReformatter(), VideoReformatter()
        self._unpacker = VideoReformatter()
        self._cutter: Graph | None = None

    def convert(self, frame: av.VideoFrame, out: Pixels) -> None:
        """Fill `out` [height, width, 3]."""
        try:
            self._framing.cut(self._scaled(frame), out)
        except av.FFmpegError as error:
            detail = f"{frame.format.name} with colour matrix {frame.colorspace} cannot be converted to RGB"
            raise Unreadable("unsupported", detail) from error

    def _scaled(self, frame: av.VideoFrame) -> Pixels:
        size, region = self._framing.scaled, self._framing.region(frame.width, frame.height)
        if self._has_alpha:
            rgba = frame.to_ndarray(format="rgba", threads=1)
            if rgba[..., 3].min() < 255:
                picture = to_rgb(Image.fromarray(within(rgba, region)))
                return np.asarray(picture.resize(size, Image.Resampling.BILINEAR))
        if region is None:
            return self._rgb(frame, size, self._scaler)
        # Colour samples cover several pixels, and a cut through one moves the colours by part of a sample.
        # That vanishes in a picture of half the size.
        splits_samples = region.x % 2 or region.y % 2
        if size == region[2:] or self._has_alpha or (splits_samples and 2 * size[0] > region.width):
            pixels = within(self._rgb(frame, (frame.width, frame.height), self._unpacker), region)
            if size == region[2:]:
                return pixels
            return self._rgb(av.VideoFrame.from_ndarray(pixels, "rgb24"), size, self._scaler)
        return self._rgb(self._cut(frame, region), size, self._scaler)

    def _cut(self, frame: av.VideoFrame, region: Box) -> av.VideoFrame:
        """The `region` as a frame that shares the pixels."""
        if self._cutter is None:
            graph = self._cutter = Graph()
            graph.threads = 1
            kind = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
            graph.link_nodes(
                graph.add("buffer", f"{kind}:colorspace={frame.colorspace}:range={frame.color_range}"),
                graph.add("crop", f"x={region.x}:y={region.y}:w={region.width}:h={region.height}:exact=1"),
                graph.add("buffersink"),
            ).configure()
        self._cutter.vpush(frame)
        return self._cutter.vpull()

    def _rgb(self, frame: av.VideoFrame, size: tuple[int, int], scaler: VideoReformatter) -> Pixels:
        matrix = _NEAREST_MATRIX.get(frame.colorspace)
        if (mapping := colour_map(frame.color_trc, frame.color_primaries)) is not None:
            if frame.colorspace == _UNTAGGED and frame.color_primaries == ColorPrimaries.BT2020:
                matrix = Colorspace.BT2020
            deep = scaler.reformat(
                frame,
                *size,
                "gbrp16le",
                src_colorspace=matrix,
                interpolation=Interpolation.BILINEAR,
                threads=1,
            )
            green, blue, red = (
                np.frombuffer(memoryview(plane), "<u2").reshape(plane.height, -1)[:, : plane.width]
                for plane in deep.planes
            )
            return mapping.apply([red, green, blue])
        # swscale scales to planar RGB with full colour resolution, and four times as fast as to packed RGB.
        layout = "rgb24" if size == (frame.width, frame.height) else "gbrp"
        rgb = scaler.reformat(
            frame, *size, layout, src_colorspace=matrix, interpolation=Interpolation.BILINEAR, threads=1
        )
        return np.asarray(self._packer.reformat(rgb, format="rgb24", threads=1).to_ndarray(), np.uint8)


def within(pixels: NDArray[Any], region: Box | None) -> Pixels:
    """A view of that part of a picture [height, width, ...]."""
    if region is None:
        return pixels
    return pixels[region.y : region.y + region.height, region.x : region.x + region.width]
