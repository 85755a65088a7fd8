"""Finds fades and dissolves, from their first frame to their last.

In a dissolve, a frame is a blend of one before it and one after. Blending two pictures weakens their edges by
a known amount, while motion only moves edges, and that tells the two apart.
"""

from collections.abc import Iterator
from itertools import chain, product

import numpy as np
from numpy.typing import NDArray

from .flow import Unexplained
from .steady import Floats, Mask, Steady, runs
from .traces import BLACK

_REACHES = (2, 4, 8, 16, 32)  # frames to either side
_LONGEST_SECONDS = 4
_LEAST_FADE = 4  # levels of mean luma


def find_fades(steady: Steady, cuts: Mask) -> Mask:
    """Which frames belong to a fade or a dissolve."""
    fading, shots = np.zeros(len(steady), bool), np.cumsum(cuts, dtype=np.int32)
    for first, last in chain(_ramps(steady, cuts), _dissolves(steady, fading)):
        if shots[first] == shots[last]:
            first, end = _extent(steady, shots, first, last)
            fading[first:end] = True
    for first, end in runs(~fading):  # the moment between a fade out and a fade in
        fading[first:end] = first > 0 and end < len(steady) and end - first < steady.frames(0.2)
    return fading


def _ramps(steady: Steady, cuts: Mask) -> Iterator[tuple[int, int]]:
    """Two frames within each fade to or from black or white: the brightness moves one way, to near that."""
    means = steady.means - BLACK
    steps = np.diff(means)
    for sign in (1, -1):
        going = sign * steps > 0.1
        going[1:-1] |= going[:-2] & going[2:] & (abs(steps[1:-1]) < 0.5)  # a repeated frame
        for first, last in runs(going & ~cuts[1:]):
            way = sign * (means[first : last + 1] - means[first])
            if way[-1] < _LEAST_FADE or np.diff(way).max() > 0.6 * way[-1]:
                continue
            dim, bright = (first, last)[::sign]
            is_white = way[-1] > 4 * _LEAST_FADE and _is_washed_out(steady.luma(bright, bright + 1)[0])
            if means[dim] < 0.35 * means[bright] or is_white:
                low, high = np.searchsorted(way, [0.2 * way[-1], 0.8 * way[-1]]) + first
                if high - low < steady.frames(_LONGEST_SECONDS):
                    yield int(low) - 1, int(high)


def _is_washed_out(luma: Floats) -> bool:
    """Nearly white, but for any bars."""
    lit = luma[np.ix_(luma.max(axis=1) > 200, luma.max(axis=0) > 200)]
    return bool(lit.size > luma.size / 4 and np.quantile(lit, 0.1) > 200)


def _dissolves(steady: Steady, known: Mask) -> Iterator[tuple[int, int]]:
    """Two frames within each dissolve that is not `known` by the time it is reached."""
    lags, unexplained = (0, *_REACHES, 2 * _REACHES[-1]), Unexplained(steady)
    products = dict(
        zip(lags, steady.measure(lambda luma: _edge_products(luma, lags), lags[-1]).T, strict=True)
    )
    for is_calm, reach in product((True, False), _REACHES):
        misfit, weakening, unlikeness = _blend_fit(products, reach)
        # Over a long time, drifting clouds and changing light look much like a blend.
        fits = unlikeness > np.maximum(0.12 if is_calm and reach < 0.7 * steady.fps else 0.5, 0.7 * misfit)
        fits &= (misfit < 0.5) & (weakening > 0.8) if is_calm else (misfit < 1) & (weakening > 0.6)
        found, confirm = np.flatnonzero(fits & (weakening < 1.4)), _is_blend if is_calm else _stands_out
        for first in found[np.argsort(misfit[found], kind="stable")].tolist():
            steady.progress()
            if not known[first : first + 2 * reach + 1].any() and confirm(steady, unexplained, first, reach):
                yield first, first + 2 * reach


def _is_blend(steady: Steady, unexplained: Unexplained, first: int, reach: int) -> bool:
    """Whether much of the picture passes evenly from a to b. A slow pan over something soft does so too."""
    a, m, b = steady.luma(first, first + 2 * reach + 1)[[0, reach, -1]]
    passing = (abs(b - a) >= 3) & (abs(m - (a + b) / 2) < 0.35 * abs(b - a))
    is_widespread = passing.sum() > 0.3 * (np.maximum(a, b) > BLACK + 3).sum()
    return bool(
        is_widespread and unexplained.in_luma(first, first + 2 * reach).mean() > abs(b - a).mean() / 2
    )


def _stands_out(steady: Steady, unexplained: Unexplained, first: int, reach: int) -> bool:
    """For shots that move too much to fit a blend: motion explains less here than on either side.

    What it leaves must be about a dissolve's share, and not the chaos of something that sweeps past the lens.
    """
    step, middle = max(1, reach // 3), first + reach
    if first - reach - step < 0 or middle + 2 * reach + step >= len(steady):
        return False
    a, b = steady.luma(first, middle + reach + 1)[[0, -1]]
    if (abs(b - a) > 10).mean() < 0.5:
        return False
    places = middle - 2 * reach, middle + 2 * reach, middle - step, middle + step
    changes = [float(unexplained.in_luma(at - step, at + step).mean()) for at in places]
    outside, inside = max(1, *changes[:2]), changes[2:]
    return bool(min(inside) > 1.7 * outside and max(inside) < outside + abs(b - a).mean() * step / reach)


def _edge_products(luma: Floats, lags: tuple[int, ...]) -> Floats:
    """The mean product of each frame's gradients with those `lag` frames later: [frames, lags]."""
    edges = np.hstack([np.diff(luma, axis=axis).reshape(len(luma), -1) for axis in (1, 2)])
    count = len(luma) - max(lags)
    products = [np.einsum("ij,ij->i", edges[:count], edges[lag : lag + count]) for lag in lags]
    return np.asarray(np.stack(products, axis=1) / edges.shape[1], np.float32)


def _blend_fit(products: dict[int, Floats], reach: int) -> tuple[Floats, Floats, Floats]:
    """For each frame a, with m and b `reach` and twice that later, how m compares with (1 - s) a + s b.

    Returns its distance from that in units of |a - b|, which is infinite unless s is near a half; how much
    its edges are weakened, 1 for a blend and 0 for motion; and 0 if a and b are one picture, 1 if unrelated.
    """
    count = max(0, len(products[0]) - 2 * reach)
    aa, mm, bb = (products[0][at : at + count] for at in (0, reach, 2 * reach))
    am, mb, ab = products[reach][:count], products[reach][reach : reach + count], products[2 * reach][:count]
    distance = np.maximum(aa + bb - 2 * ab, 1e-3)  # |a - b|^2
    s = ((mb - am - ab + aa) / distance).clip(0.01, 0.99)
    misfit = np.sqrt(np.maximum(aa + mm - 2 * am - s**2 * distance, 0) / distance)
    misfit[(abs(s - 0.5) > 0.2) | (distance < 1)] = np.inf
    weakening = ((1 - s) * aa + s * bb - mm) / (s * (1 - s) * distance)
    return misfit, weakening, distance / np.maximum(aa + bb, 1e-3)


def _extent(steady: Steady, shots: NDArray[np.integer], first: int, last: int) -> tuple[int, int]:
    """Follow the blend between two frames outwards, for as long as it keeps a fair part of its pace."""
    longest = steady.frames(_LONGEST_SECONDS)
    low = max(first - longest, int(np.searchsorted(shots, shots[first])))
    high = min(last + longest, int(np.searchsorted(shots, shots[last], side="right")))
    luma = steady.luma(low, high).reshape(high - low, -1)
    direction = luma[last - low] - luma[first - low]
    way = luma @ direction / (direction @ direction) * (last - first)  # in frames of the blend's mean pace
    middle = (first + last) // 2 - low
    return low + middle - _lasting(-way[middle::-1]), low + middle + 1 + _lasting(way[middle:])


def _lasting(way: Floats) -> int:
    """After how many frames the way is furthest ahead of a slow pace, before it falls behind for good."""
    lead = way - 0.3 * np.arange(len(way))
    behind = np.flatnonzero(np.maximum.accumulate(lead) - lead > 1.5)
    return int(np.argmax(lead[: behind[0] if len(behind) else None]))
