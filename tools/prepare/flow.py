"""Optical flow between a video's thumbnails."""

from functools import lru_cache

import cv2
import numpy as np

from ...utils.media.picture import Pixels
from .steady import Steady
from .traces import THUMBNAIL


class Unexplained:
    """The part of the difference between two frames that is not motion."""

    def __init__(self, steady: Steady) -> None:
        self._steady = steady
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(0)
        self._flow.setPatchStride(3)
        self._grid = np.indices((THUMBNAIL, THUMBNAIL), np.float32)[::-1].transpose(1, 2, 0)
        self._aligned = lru_cache(64)(self._align)

    def in_luma(self, first: int, second: int) -> Pixels:
        """The difference in luma that remains once the first is moved onto the second, pixel by pixel."""
        new, moved = map(_grey, self._aligned(first, second))
        return np.asarray(cv2.absdiff(moved, new), np.uint8)

    def at_most(self, first: int, second: int) -> float:
        """What remains in the fiftieth of the picture that changes most. Colour counts for half."""
        new, moved = self._aligned(first, second)
        changes = (cv2.absdiff(moved, new).mean(axis=2) + cv2.absdiff(_grey(moved), _grey(new))) / 2
        return float(np.sort(changes, None)[-changes.size // 50 :].mean())

    def between(self, first: int, second: int) -> float:
        """The mean difference in colour that remains once the first is moved onto the second."""
        new, moved = self._aligned(first, second)
        return float(cv2.absdiff(moved, new).mean())

    def _align(self, first: int, second: int) -> tuple[Pixels, Pixels]:
        old, new = (self._steady.picture(min(max(0, at), len(self._steady) - 1)) for at in (first, second))
        flow = self._flow.calc(_grey(new), _grey(old), None)  # type: ignore[call-overload]
        moved = cv2.remap(old, self._grid + flow, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return new, np.asarray(moved, np.uint8)


def _grey(picture: Pixels) -> Pixels:
    return np.asarray(cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY), np.uint8)
