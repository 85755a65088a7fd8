"""The one decode of a video, which leaves all that later steps need in `traces`. It runs in a decoder."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from ...utils.errors import Unreadable
from ...utils.media.picture import Pixels
from ...utils.media.sweep import entry_points, frames_from
from ...utils.media.timeline import Timeline, survey
from ...utils.media.types import Box, Crop, MediaFile, Progress
from ...utils.media.video import Painter, within
from .bars import measure_sides, picture_box
from .traces import THUMBNAIL, writing_trace

STRETCH_SECONDS = 60
"""About so much of a video is one job, and is all that a kill can undo."""

_SAMPLED_SIDE = 5 * THUMBNAIL
_SCORED_PER_SECOND = 4
_SCORED_SIDE, _STILL_SIDE, _FLOW_SIDE = 384, 192, 96


class Stretch(NamedTuple):
    """The frames from the time `first` up to `end`, in ticks."""

    timeline: Timeline
    first: int
    end: float

    @property
    def start(self) -> float:
        """In seconds."""
        return (self.first - self.timeline.first) / self.timeline.ticks_per_second


def divide(file: MediaFile, progress: Progress) -> list[Stretch]:
    with file.open(progress) as source:
        timeline = survey(source)
        starts = list(entry_points(source, timeline, STRETCH_SECONDS))
    return [Stretch(timeline, *times) for times in zip(starts, [*starts[1:], math.inf], strict=True)]


def scan(file: MediaFile, stretch: Stretch, path: Path, progress: Progress) -> None:
    """Write the stretch's trace to `path`. If it is damaged, the trace ends there and says why."""
    cv2.setNumThreads(1)
    timeline, first, end = stretch
    thumbnails, scorer = _Thumbnails(timeline), _Scorer(timeline)
    with (
        writing_trace(path) as trace,
        file.open(progress) as source,
        closing(frames_from(source, timeline, first)) as frames,
    ):
        try:
            for tick, frame in frames:
                progress()
                if tick >= end:
                    break
                if tick >= first:
                    time = (tick - timeline.first) / timeline.ticks_per_second
                    trace.add(time, thumbnails.of(frame), scorer.score(frame, time))
        except Unreadable as error:
            if error.kind == "cannot open":  # that may pass
                raise
            trace.fail(str(error))


class _Thumbnails:
    def __init__(self, timeline: Timeline) -> None:
        self._painter = Painter(timeline, (THUMBNAIL, THUMBNAIL), Crop("stretch"))
        self._sampler = VideoReformatter()

    def of(self, frame: av.VideoFrame) -> Pixels:
        # Averaging every pixel of a large frame would take half as long as decoding it.
        if min(frame.width, frame.height) > 3 * _SAMPLED_SIDE and not frame.format.has_palette:
            sides = _SAMPLED_SIDE, _SAMPLED_SIDE
            frame = self._sampler.reformat(frame, *sides, interpolation=Interpolation.POINT, threads=1)
        self._painter.paint(frame, thumbnail := np.empty((THUMBNAIL, THUMBNAIL, 3), np.uint8))
        return thumbnail


class _Scorer:
    """Looks closely at a few frames a second."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._shown = timeline, (timeline.info.width, timeline.info.height)
        self._size = _fitted(self._shown, _SCORED_SIDE)
        self._painter, self._grey = Painter(timeline, self._size, Crop("stretch")), VideoReformatter()
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(1)
        self._slot = -1
        self._last: tuple[float, Pixels] | None = None

    def score(self, frame: av.VideoFrame, time: float) -> dict[str, Any]:
        if (slot := int(time * _SCORED_PER_SECOND)) == self._slot:
            return {}
        wants_still, self._slot = slot // 2 != self._slot // 2, slot
        picture = np.empty((*self._size[::-1], 3), np.uint8)
        self._painter.paint(frame, picture)
        grey, sides = np.asarray(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), np.uint8), self._sides(frame)
        box = picture_box(np.array([sides]), *self._shown) if any(sides[4:]) else Box(0, 0, *self._shown)
        inside = within(grey, box.scaled(self._shown, self._size))
        edges = cv2.Laplacian(inside[1:-1, 1:-1] if min(inside.shape) > 2 else inside, cv2.CV_16S)
        return {
            "sides": sides,
            "sharpness": float(cv2.meanStdDev(edges)[1].item()),
            "exposure": float(inside.mean()) / 255,
            "motion": self._motion(grey, time, box),
            "still": _jpeg(picture) if wants_still else None,
        }

    def _sides(self, frame: av.VideoFrame) -> list[int]:
        """`measure_sides`, in the pixels of the picture as it is shown."""
        stored = self._grey.reformat(frame, format="gray", threads=1).to_ndarray()
        grey = np.ascontiguousarray(self._timeline.orientation.apply(np.asarray(stored, np.uint8)))
        scales = [self._shown[0] / grey.shape[1], self._shown[1] / grey.shape[0]] * 4
        return [round(lines * scale) for lines, scale in zip(measure_sides(grey), scales, strict=True)]

    def _motion(self, grey: Pixels, time: float, box: Box) -> float | None:
        """The mean optical flow since the frame scored last, in percent of the box's longer side a second."""
        small = np.asarray(cv2.resize(grey, (_FLOW_SIDE, _FLOW_SIDE), interpolation=cv2.INTER_AREA), np.uint8)
        last, self._last = self._last, (time, small)
        if last is None:
            return None
        flow = self._flow.calc(last[1], small, None)  # type: ignore[call-overload]
        flow = within(flow, box.scaled(self._shown, (_FLOW_SIDE, _FLOW_SIDE))) * self._shown / _FLOW_SIDE
        moved = float(np.hypot(flow[..., 0], flow[..., 1]).mean())
        return 100 * moved / max(box.width, box.height) / (time - last[0])


def _fitted(size: tuple[int, int], longest: int) -> tuple[int, int]:
    width, height = (max(1, round(side * longest / max(size))) for side in size)
    return width, height


def _jpeg(picture: Pixels) -> bytes:
    small = cv2.resize(picture, _fitted(picture.shape[1::-1], _STILL_SIDE), interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", small[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 70])[1].tobytes()
