"""From a video's trace to its shots, with their crops, scores and prints. It runs in a decoder."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np

from ...utils.files import replacing, sync, write_text
from ...utils.media.types import Box, MediaFile, MediaInfo, Progress
from .bars import picture_box
from .duplicates import make_print
from .segments import Segment, segments
from .steady import Steady
from .thresholds import Splitting
from .traces import THUMBNAIL, Trace, fault_of

_JUNK = {
    "black": "nothing is lit",
    "blank": "the picture is one flat colour",
    "fade": "a fade or a dissolve",
    "frozen": "nothing moves",
}


@dataclass(frozen=True, slots=True)
class Shot:
    """A span of a video. With a `reason` it is not for training, and `detail` says more."""

    start: float
    end: float
    crop: Box
    motion: float | None = None
    sharpness: float | None = None
    exposure: float | None = None
    reason: str | None = None
    detail: str = ""
    is_first_part: bool = False
    """Whether it is a whole shot, or begins one that was divided for its length."""
    print_at: tuple[int, int] = (0, 0)
    """The offset and the length of its print, in bytes."""


def write_shots(
    file: MediaFile,
    info: MediaInfo,
    traces: Sequence[tuple[float, Path | str]],
    splitting: Splitting,
    path: Path,
    progress: Progress,
) -> None:
    """Write the shots to `path`, and their prints beside it.

    `traces` has each stretch's start, and its file or why it has none.
    """
    cv2.setNumThreads(1)
    shots: list[Shot] = []
    whole, ends = Box(0, 0, info.width, info.height), [start for start, _ in traces[1:]] + [info.duration]
    with replacing(prints_path(path)) as temporary:
        with temporary.open("wb") as prints:
            first = 0
            for last, end in enumerate(ends):  # A stretch that is damaged ends a run of sound ones.
                start, found = traces[last]
                fault = fault_of(found) if isinstance(found, Path) else found
                if fault is None and last + 1 < len(traces):
                    continue
                trace = Trace([part for _, part in traces[first : last + 1] if isinstance(part, Path)])
                sound = end if fault is None else float(trace.times.max(initial=start))
                if len(trace):
                    shots += _shots(Steady(trace, progress), sound, info, splitting, prints)
                if fault is not None:
                    shots.append(
                        Shot(_rounded(sound), _rounded(end), whole, reason="unreadable", detail=fault)
                    )
                first = last + 1
        sync(temporary)
    write_text(path, json.dumps([astuple(shot) for shot in shots if shot.end > shot.start]))


def read_shots(path: Path) -> Iterator[Shot]:
    for start, end, crop, *rest, place in json.loads(path.read_bytes()):
        yield replace(Shot(start, end, Box(*crop), *rest), print_at=tuple(place))


def prints_path(shots: Path) -> Path:
    return shots.with_suffix(".prints")


def _shots(
    steady: Steady, end: float, info: MediaInfo, splitting: Splitting, prints: BinaryIO
) -> Iterator[Shot]:
    times = np.append(steady.trace.times, end)
    for segment in segments(steady, splitting):
        steady.progress()
        first, last, junk, is_first_part = segment
        shot = Shot(_rounded(times[first]), _rounded(times[last]), Box(0, 0, info.width, info.height))
        if junk is not None:
            # Only a part of what may be hours is scored.
            shot = _scored(steady, segment._replace(end=min(last, first + steady.frames(10))), shot)
            yield replace(shot, reason=junk, detail=_JUNK[junk])
            continue
        shot = _scored(steady, segment, shot)
        x, y, width, height = np.multiply(shot.crop, THUMBNAIL) / ([info.width, info.height] * 2)
        box = float(x), float(y), float(width), float(height)
        pixels = make_print(steady.luma(first, last), times[first:last], box)
        yield replace(
            shot, is_first_part=is_first_part, print_at=(prints.tell(), prints.write(pixels.tobytes()))
        )


def _scored(steady: Steady, segment: Segment, shot: Shot) -> Shot:
    """With the medians of its frames' scores, and without its bars."""
    first, end, junk, _ = segment
    names = "sides", "sharpness", "exposure", "motion"
    sides, sharpness, exposure, motion = (steady.trace.scores(name, first, end) for name in names)
    scored = np.flatnonzero(~np.isnan(exposure) & (steady.shown[first:end] == np.arange(first, end)))
    if not len(scored):
        return shot
    motion = motion[scored[1:]]  # The first is measured from a frame of the shot before.
    motion = motion[~np.isnan(motion)]
    return replace(
        shot,
        crop=shot.crop if junk else picture_box(np.stack(list(sides[scored])), *shot.crop[2:]),
        motion=round(float(np.mean(motion)), 2) if len(motion) else None,
        sharpness=round(float(np.median(sharpness[scored])), 1),
        exposure=round(float(np.median(exposure[scored])), 3),
    )


def _rounded(seconds: float) -> float:
    """To a microsecond, and never to before the frame."""
    return math.ceil(seconds * 1e6 - 1e-3) / 1e6
