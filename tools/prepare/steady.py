"""A video's thumbnails without its flashes, which are neither cuts nor motion."""

from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...utils.media.picture import Pixels
from ...utils.media.types import Progress
from .traces import Trace

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]

_BLOCK_FRAMES = 2048
_FLASH_SECONDS = 0.25
_FLASH_RISE = 6  # levels of mean luma, in one frame


class Steady:
    """While a flash lasts, the frame before it is held."""

    def __init__(self, trace: Trace, progress: Progress) -> None:
        self.trace, self.progress = trace, progress
        steps = np.diff(trace.times)
        self.fps = 1 / max(float(np.median(steps)), 1e-3) if len(steps) else 1.0
        self.shown = np.arange(len(trace))
        """For each frame, the one that stands for it."""
        means = self.measure(lambda luma: luma.mean(axis=(1, 2)))
        for first, end in list(self._flashes(means)):
            self.shown[first:end] = first - 1
        self.means = means[self.shown]
        """The mean luma of each frame."""

    def __len__(self) -> int:
        return len(self.trace)

    def frames(self, seconds: float, least: int = 1) -> int:
        return max(least, round(seconds * self.fps))

    def luma(self, first: int, end: int) -> Floats:
        shown = self.shown[first:end]
        return np.asarray(self.trace.luma(shown[0], shown[-1] + 1)[shown - shown[0]], np.float32)

    def picture(self, frame: int) -> Pixels:
        return self.trace.picture(self.shown[frame])

    def measure(self, function: Callable[[Floats], NDArray[Any]], reach: int = 0) -> NDArray[Any]:
        """`function` turns n + `reach` frames of luma into n values. Past the end, the last frame stays."""
        parts = []
        for first in range(0, len(self), _BLOCK_FRAMES):
            self.progress()
            end = min(first + _BLOCK_FRAMES, len(self))
            luma = self.luma(first, min(end + reach, len(self)))
            parts.append(
                function(np.pad(luma, ((0, end + reach - first - len(luma)), (0, 0), (0, 0)), "edge"))
            )
        return np.concatenate(parts)

    def _flashes(self, means: Floats) -> Iterator[tuple[int, int]]:
        """Light is added for a moment: the picture brightens at once, darkens nowhere, and comes back."""
        rises, end = np.diff(means, prepend=means[0]), 0
        for first in np.flatnonzero(rises > _FLASH_RISE).tolist():
            added = means[first : first + self.frames(_FLASH_SECONDS, least=3) + 1] - means[first - 1]
            back = np.flatnonzero(added < np.maximum(2, 0.12 * np.maximum.accumulate(added)))
            if first <= end or not len(back):
                continue
            # The top of a fade through white comes back too, but the brightness was rising before it.
            if rises[max(0, first - 2) : first].sum() > added[: back[0]].max() / 5:
                continue
            luma = self.luma(first - 1, first + back[0] + 1)
            darkest = cv2.erode(np.minimum(luma[0], luma[-1]), np.ones((3, 3), np.uint8))  # it may have moved
            darker = luma[1:-1] < darkest - 12
            if darker.mean() < 0.03 and np.ptp(luma[0]) > _FLASH_RISE and _shows_through(luma[0], luma[1]):
                yield first, (end := first + int(back[0]))


def _shows_through(before: Floats, lit: Floats) -> bool:
    """A flash whites the picture out or leaves it visible, unlike a few frames of a brighter shot."""
    shapes = (before - before.mean()).ravel(), (lit - lit.mean()).ravel()
    return bool(
        np.quantile(lit, 0.25) > 180 or np.vdot(*shapes) > 0.4 * np.prod(np.linalg.norm(shapes, axis=1))
    )


def runs(mask: Mask) -> list[tuple[int, int]]:
    """The first and the end of each run of true values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
