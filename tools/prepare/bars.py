"""Finds the black bars around a picture."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...utils.media.picture import Pixels
from ...utils.media.types import Box

_BRIGHTEST_BAR = 24  # of 255. Bars that went through a wrong range or a tape are dark grey.
_DARK, _LIT = 2.5, 5  # levels above the bar: of a line's mean, and of a pixel
_LIT_SHARE = 0.25  # of the first line of the picture
_EDGE_LINES = 8  # Compression and scaling smear a bar's edge over this many.


def measure_sides(grey: Pixels) -> list[int]:
    """For the left, top, right and bottom: how many lines are dark, then how many of them are a bar.

    A bar ends in a straight, sharp edge, which the dark parts of a night scene lack.
    """
    rims = grey[:, 0], grey[0], grey[:, -1], grey[-1]
    if min(float(rim.mean()) for rim in rims) > _BRIGHTEST_BAR:
        return [0] * 8
    down, across = (cv2.reduce(grey, axis, cv2.REDUCE_AVG, dtype=cv2.CV_32F).ravel() for axis in (0, 1))
    sides = (grey.T, down), (grey, across), (grey.T[::-1], down[::-1]), (grey[::-1], across[::-1])
    dark, bars = zip(*(_side(lines, means) for lines, means in sides), strict=True)
    return [*dark, *bars]


def _side(lines: Pixels, means: NDArray[Any]) -> tuple[int, int]:
    if (level := float(means[0])) > _BRIGHTEST_BAR:
        return 0, 0
    rises = means - level
    dark = int(np.argmax(rises > _DARK))
    if rises[dark] <= _DARK:
        return len(lines), 0
    rise = rises[dark : dark + _EDGE_LINES]
    edge = dark + int(np.argmax(rise >= 0.75 * rise.max()))
    is_straight = (lines[edge] > level + _LIT).mean() >= _LIT_SHARE
    before = max(0, dark - _EDGE_LINES // 2)
    is_sharp = rise.max() > 4 * rises[before] + _DARK
    return dark, edge if dark and is_straight and is_sharp and _is_even(lines[: max(1, before)]) else 0


def _is_even(bar: Pixels) -> bool:
    """Along its length, as a night sky is not. Several lines are averaged, against noise."""
    darkest, brightest = np.quantile(bar[:: max(1, len(bar) // 16)].mean(axis=0), [0.05, 0.95])
    return bool(brightest - darkest <= _LIT + 8 / len(bar) ** 0.5)


def picture_box(sides: NDArray[np.integer], width: int, height: int) -> Box:
    """What lies within the bars, from `measure_sides` of some frames of a shot: [frames, 8]."""
    if not len(sides):
        return Box(0, 0, width, height)
    dark, seen = np.quantile(sides[:, :4], 0.1, axis=0, method="higher"), np.sort(sides[:, 4:], axis=0)
    bars = np.zeros(4, int)
    for side, edges in enumerate(seen.T):
        if 2 * np.count_nonzero(edges) >= len(edges):
            edge = int(np.median(edges[edges > 0]))
            bars[side] = edge if dark[side] >= edge - _EDGE_LINES else 0
    # Bars come in pairs. Where the picture is dark beside one, its twin tells where it ends.
    twins = np.roll(bars, 2)
    bars = np.where((bars == 0) & (dark >= twins - _EDGE_LINES), twins, bars)
    # A wide dark part on one side only, such as a night sky above a lit field, belongs to the picture.
    lengths = np.array([width, height] * 2)
    bars[(bars > lengths / 10) & (np.roll(dark, 2) < bars / 4)] = 0
    left, top, right, bottom = bars.tolist()
    if left + right > 0.8 * width or top + bottom > 0.8 * height:
        return Box(0, 0, width, height)
    return Box(left, top, width - left - right, height - top - bottom)
