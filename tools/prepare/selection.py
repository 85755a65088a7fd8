"""Decides which shots are kept."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...utils.media.types import MediaInfo
from ...utils.progress import note_progress
from .duplicates import find_repeats
from .footage import Video
from .library import Library
from .shots import Shot
from .thresholds import Thresholds, flag

_LIMITS = {
    "min_motion": ("motion", "little motion"),
    "min_sharpness": ("sharpness", "blurred"),
    "min_exposure": ("exposure", "too dark"),
    "max_exposure": ("exposure", "too bright"),
}


class Judged(NamedTuple):
    video: Video
    shot: Shot
    info: MediaInfo


def select(
    videos: Sequence[Video], library: Library, thresholds: Thresholds, standing: Callable[[Judged], int]
) -> list[Judged]:
    """Every span of every video in order, with a reason where it is dropped.

    Of shots that repeat each other, the one of the highest `standing` stays. Among equals the first does,
    unless another is both much larger and sharper.
    """
    spans = [
        span for video in videos if not library.fault(video) for span in _judged(video, library, thresholds)
    ]
    if thresholds.duplicate_similarity == 1:
        return spans
    good = [number for number, span in enumerate(spans) if span.shot.reason is None]
    good.sort(key=lambda number: -standing(spans[number]))

    def is_better(shot: int, other: int) -> bool:
        new, old = spans[good[shot]], spans[good[other]]
        # Between files of nearly one size, the scaling sways the sharpness more than the quality does.
        is_larger = new.info.width * new.info.height > 3 * old.info.width * old.info.height
        is_sharper = (new.shot.sharpness or 0) > 1.1 * (old.shot.sharpness or 0)
        return is_larger and is_sharper and standing(new) == standing(old)

    rates, least = [spans[number].info.fps for number in good], thresholds.duplicate_similarity
    repeats = find_repeats(rates, lambda at: library.print_of(*spans[good[at]][:2]), least, is_better)
    for repeat in list(repeats):
        span, (video, original, _) = spans[good[repeat.shot]], spans[good[repeat.original]]
        detail = (
            f"it repeats {video.path} from {original.start:.2f} s to {original.end:.2f} s, "
            f"with a similarity of {repeat.similarity:.2f}"
        )
        spans[good[repeat.shot]] = span._replace(shot=replace(span.shot, reason="duplicate", detail=detail))
    return spans


def _judged(video: Video, library: Library, thresholds: Thresholds) -> Iterator[Judged]:
    note_progress()
    info = library.info(video)
    for shot in library.shots(video):
        if shot.reason is None and (fault := next(_faults(shot, thresholds), None)):
            shot = replace(shot, reason=fault[0], detail=fault[1])
        yield Judged(video, shot, info)


def _faults(shot: Shot, thresholds: Thresholds) -> Iterator[tuple[str, str]]:
    if (seconds := round(shot.end - shot.start, 3)) < thresholds.min_seconds:
        yield "too short", f"it lasts {seconds:g} s, and --min-seconds is {thresholds.min_seconds:g}"
    for name, (score, reason) in _LIMITS.items():
        value, limit = getattr(shot, score), getattr(thresholds, name)
        if value is not None and (value < limit if name.startswith("min") else value > limit):
            yield reason, f"its {score} is {value:g}, and {flag(name)} is {limit:g}"
