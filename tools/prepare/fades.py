"""Finds fades and dissolves, from their first frame to their last.

In both, a frame is a blend of one before it and one after. Blending two pictures weakens their edges by a
known amount, while motion only moves edges, and that tells the two apart.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .steady import Mask, Steady, runs

_REACHES = (2, 4, 8, 16, 32)  # frames to either side
_LONGEST_SECONDS = 4


def find_fades(steady: Steady, cuts: Mask) -> Mask:
    """Which frames belong to a fade or a dissolve."""
    fading, shots = np.zeros(len(steady), bool), np.cumsum(cuts)
    lags = (0, *_REACHES, 2 * _REACHES[-1])
    products = dict(
        zip(lags, steady.measure(lambda luma: _edge_products(luma, lags), lags[-1]).T, strict=True)
    )
    for reach in _REACHES:
        for middle in _blends(products, reach, strict=reach > 0.7 * steady.fps):
            first, last = middle - reach, middle + reach
            if shots[first] == shots[last] and not fading[first : last + 1].any():
                first, end = _extent(steady, shots, first, last)
                fading[first:end] = True
    for first, end in runs(~fading):  # the moment between a fade out and a fade in
        fading[first:end] = first > 0 and end < len(steady) and end - first < steady.frames(0.2)
    return fading


def _edge_products(luma: NDArray[np.float32], lags: tuple[int, ...]) -> NDArray[np.float32]:
    """The mean product of each frame's gradients with those `lag` frames later: [frames, lags]."""
    edges = np.hstack([np.diff(luma, axis=axis).reshape(len(luma), -1) for axis in (1, 2)])
    count = len(luma) - max(lags)
    products = [np.einsum("ij,ij->i", edges[:count], edges[lag : lag + count]) for lag in lags]
    return np.stack(products, axis=1) / np.float32(edges.shape[1])


def _blends(products: dict[int, NDArray[np.float32]], reach: int, strict: bool) -> Iterator[int]:
    """The frames m that are near (1 - share) a + share b, with a and b `reach` frames away. Best first."""
    count = max(0, len(products[0]) - 2 * reach)
    aa, mm, bb = (products[0][at : at + count] for at in (0, reach, 2 * reach))
    am, mb, ab = products[reach][:count], products[reach][reach : reach + count], products[2 * reach][:count]
    distance = np.maximum(aa + bb - 2 * ab, 1e-3)  # |a - b|^2
    share = ((mb - am - ab + aa) / distance).clip(0.01, 0.99)
    misfit = np.sqrt(np.maximum(aa + mm - 2 * am - share**2 * distance, 0) / distance)
    weakening = ((1 - share) * aa + share * bb - mm) / (share * (1 - share) * distance)  # 1 for a blend
    unlikeness = distance / np.maximum(aa + bb, 1e-3)  # 0 for one picture, 1 for two unrelated ones
    is_blend = (abs(share - 0.5) < 0.2) & (weakening > 0.8) & (weakening < 1.4) & (misfit < 0.5)
    # Over a long time, drifting clouds and changing light look much like a blend.
    is_blend &= (distance > 1) & (unlikeness > np.maximum(0.5 if strict else 0.15, 0.7 * misfit))
    found = np.flatnonzero(is_blend)
    yield from (found[np.argsort(misfit[found], kind="stable")] + reach).tolist()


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


def _lasting(way: NDArray[np.float32]) -> int:
    """After how many frames the way is furthest ahead of a slow pace, before it falls behind for good."""
    lead = way - 0.3 * np.arange(len(way))
    behind = np.flatnonzero(np.maximum.accumulate(lead) - lead > 1.5)
    return int(np.argmax(lead[: behind[0] if len(behind) else None]))
