"""Where an excerpt lies in its file: the times, the frames and the box that it stands for."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import Unreadable
from .types import TIME_EPSILON, Box, Excerpt, MediaInfo

Moments = NDArray[np.float64]
"""When each frame appears, in seconds after the first."""

_ROUNDING = 0.001 - TIME_EPSILON  # Listings round or cut their times to milliseconds.
# How far a span may run past the file's end: listings have whole seconds, or the length of the sound.
_OVERRUN_SECONDS, _OVERRUN_SHARE = 1.0, 0.1


class Span(NamedTuple):
    """An excerpt, measured. `start` and `last` are in seconds after the file's first frame."""

    info: MediaInfo
    box: Box | None = None
    start: float = 0.0
    last: float = math.inf
    """When its last frame appears."""

    def moment(self, seconds: float) -> float:
        """A time in the file that shows the same frame as `seconds` in the span."""
        return min(self.start + seconds, self.last)


def find_span(excerpt: Excerpt | None, whole: MediaInfo, moments: Moments | None = None) -> Span:
    """Raises `Unreadable` unless the file holds the excerpt. A video's span of time needs its `moments`."""
    if excerpt is None:
        return Span(whole)
    box = _checked_box(excerpt.box, whole)
    info = whole if box is None else whole._replace(width=box.width, height=box.height)
    if not excerpt.is_timed or not (whole.duration or excerpt.start):
        return Span(info, box)
    if not whole.duration:
        raise Unreadable("bad span", f"it starts at {excerpt.at(excerpt.start)}, and the file is one image")
    assert moments is not None
    start, end = _bounds(excerpt, whole, moments)
    first = int(np.searchsorted(moments, start, "right")) - 1
    stop = int(np.searchsorted(moments, end, "left"))
    covered = float((moments[stop] if stop < len(moments) else whole.duration) - moments[first])
    info = info._replace(duration=end - start, fps=(stop - first) / covered)
    return Span(info, box, start, float(moments[stop - 1]))


def _checked_box(box: Box | None, whole: MediaInfo) -> Box | None:
    """None for all of the picture."""
    if box is None or box == (0, 0, whole.width, whole.height):
        return None
    x, y, width, height = map(int, box)
    if not (0 <= x < x + width <= whole.width and 0 <= y < y + height <= whole.height):
        raise Unreadable("bad crop", f"it is {box}, and the picture is {whole.width}x{whole.height}")
    return Box(x, y, width, height)


def _bounds(excerpt: Excerpt, whole: MediaInfo, moments: Moments) -> tuple[float, float]:
    """The start and the end in seconds."""
    in_frames = excerpt.unit == "frames"
    length = f"has {len(moments):,} frames" if in_frames else f"lasts {whole.duration:.6g} s"

    def seconds(value: float) -> float:
        if not in_frames:
            return _snapped(value, moments, whole.duration)
        beyond = value - len(moments)
        return float(moments[int(value)]) if beyond < 0 else whole.duration + beyond / whole.fps

    if not 0 <= excerpt.start < math.inf or (start := seconds(excerpt.start)) >= whole.duration:
        raise Unreadable("bad span", f"it starts at {excerpt.at(excerpt.start)}, and the file {length}")
    if excerpt.end is None or excerpt.end == math.inf:
        return start, whole.duration
    if not excerpt.end > excerpt.start or (end := seconds(excerpt.end)) <= start + TIME_EPSILON:
        ends = f"it starts at {excerpt.at(excerpt.start)} and ends at {excerpt.at(excerpt.end)}"
        raise Unreadable("bad span", ends)
    if end - whole.duration > max(_OVERRUN_SECONDS, _OVERRUN_SHARE * (end - start)) + _ROUNDING:
        raise Unreadable("bad span", f"it ends at {excerpt.at(excerpt.end)}, and the file {length}")
    return start, min(end, whole.duration)


def _snapped(seconds: float, moments: Moments, duration: float) -> float:
    """The change of frame that `seconds` was rounded from, if there is one."""
    at = int(np.searchsorted(moments, seconds))
    nearest = min([*moments[max(0, at - 1) : at + 1].tolist(), duration], key=lambda t: abs(t - seconds))
    return float(nearest if abs(nearest - seconds) < _ROUNDING else seconds)
