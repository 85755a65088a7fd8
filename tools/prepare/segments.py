"""Divides a video's frames into shots, and into the fades and dead stretches between them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .cuts import find_cuts
from .fades import find_fades
from .steady import Floats, Mask, Steady, runs
from .thresholds import Splitting
from .traces import BLACK, WHITE

_RANGE = (WHITE - BLACK) / 255
_FLAT = 4  # levels between the darkest and the brightest part of a blank frame
_FROZEN_SECONDS = 1.0  # A shot may hold still for less.
_REMNANT_SECONDS = 0.4
_SPECKS = 3  # So many of a thumbnail's pixels may be noise.


class Segment(NamedTuple):
    first: int
    end: int
    junk: str | None = None
    """"black", "blank", "fade" or "frozen". None for a shot."""
    is_first_part: bool = True


def segments(steady: Steady, splitting: Splitting) -> Iterator[Segment]:
    """In order. Each frame is in exactly one."""
    darkest, brightest = steady.measure(_extremes).T
    black = brightest <= BLACK + splitting.black_level * _RANGE
    blank = black | (brightest - darkest < _FLAT)
    cuts = find_cuts(steady, splitting.cut_threshold)
    dead = blank | find_fades(steady, cuts)
    level = splitting.frozen_level * _RANGE
    still = _still_windows(steady, level)
    starts = np.where(dead, False, cuts) | np.diff(dead, prepend=not dead[0])
    for first, end in pairwise([*np.flatnonzero(starts).tolist(), len(steady)]):
        if dead[first]:
            yield Segment(first, end, _dead_kind(steady, black[first:end], blank[first:end]))
        else:
            yield from _shots(steady, first, end, still, level, splitting.max_seconds)


def _dead_kind(steady: Steady, black: Mask, blank: Mask) -> str:
    if not blank.all() and blank.sum() < steady.frames(0.5):
        return "fade"
    return "black" if 2 * black.sum() >= blank.sum() else "blank"


def _shots(
    steady: Steady, first: int, end: int, still: Mask, level: float, longest: float
) -> Iterator[Segment]:
    """What lies between two cuts."""
    window, remnant = steady.frames(_FROZEN_SECONDS), steady.frames(_REMNANT_SECONDS)
    frozen = np.zeros(end - first, bool)
    for low, high in runs(still[first : max(first, end - window + 1)]):
        frozen[low : high + window - 1] = True
    # At a variable rate, as in a screen recording, one frame may stay for long.
    lengths = np.diff(steady.trace.times[first : end + 1])
    frozen[: len(lengths)] |= lengths >= _FROZEN_SECONDS
    for low, high in runs(~frozen) if frozen.any() else ():  # such as a still that the encoder sharpens
        frozen[low:high] = high - low < remnant
    edges = np.flatnonzero(np.diff(frozen, prepend=not frozen[0])) + first
    for low, high in pairwise([*edges.tolist(), end]):
        if frozen[low - first]:
            yield Segment(low, high, "frozen")
            continue
        for part in _parts(steady, low, high, longest):
            yield Segment(*part, "frozen" if _never_moves(steady, *part, level) else None, part[0] == low)


def _parts(steady: Steady, first: int, end: int, longest: float) -> Iterator[tuple[int, int]]:
    times = steady.trace.times[first:end]
    seconds = times[-1] - times[0] + 1 / steady.fps
    count = int(np.ceil(seconds / longest - 1e-6))
    starts = np.searchsorted(times, times[0] + seconds * np.arange(count) / count - 1e-6) + first
    return pairwise(np.unique([*starts, end]).tolist())


def _extremes(luma: Floats) -> Floats:
    return np.sort(luma.reshape(len(luma), -1), axis=1)[:, [_SPECKS, -1 - _SPECKS]]


def _moved(change: Floats, level: float) -> Mask:
    return np.asarray(np.count_nonzero(np.abs(change) >= level, axis=(1, 2)) > _SPECKS)


def _still_windows(steady: Steady, level: float) -> Mask:
    """From which frames on nothing moves for `_FROZEN_SECONDS`."""
    reach = steady.frames(_FROZEN_SECONDS, least=2) - 1
    drifts = steady.measure(lambda luma: _moved(luma[reach:] - luma[:-reach], level), reach)
    steps = np.cumsum(steady.measure(lambda luma: _moved(np.diff(luma, axis=0), level), 1))
    steps = np.pad(steps, (1, reach), constant_values=(0, steps[-1]))
    return np.asarray(~drifts & (steps[reach:][: len(steady)] == steps[: len(steady)]))


def _never_moves(steady: Steady, first: int, end: int, level: float) -> bool:
    """Frames are averaged in runs first, so that grain does not count as motion."""
    run = steady.frames(0.2)
    if (count := (end - first) // run) < 4:
        return False
    luma = steady.luma(first, first + count * run)
    means = luma.reshape(count, run, *luma.shape[1:]).mean(axis=1)
    return not _moved(means[1:-1] - np.median(means, axis=0), level).any()
