"""The size and the length at which each row trains."""

from collections.abc import Sequence

import numpy as np

from ....utils.media.types import TIME_EPSILON


def nearest_size(shapes: np.ndarray, sizes: Sequence[Sequence[int]]) -> np.ndarray:
    """For each `[width, height]`, the index of the size nearest in aspect ratio.

    Unknown shapes, which are of unreadable files, are shared out as the known ones are. In a size of their
    own, they would be replaced by clips of another shape.
    """
    known = shapes.min(axis=1) > 0
    ratios = np.log(shapes[known, 0] / shapes[known, 1])
    nearest = np.zeros(len(shapes), np.uint8)
    best = np.full(len(ratios), np.inf)
    chosen = nearest[known]
    for index, (width, height) in enumerate(sizes):
        distance = np.abs(ratios - np.log(width / height))
        chosen[distance < best] = index
        best = np.minimum(best, distance)
    nearest[known] = chosen
    nearest[~known] = np.resize(chosen, len(shapes) - len(chosen))
    return nearest


def longest_filled(durations: np.ndarray, lengths: Sequence[int], fps: float) -> np.ndarray:
    """For each duration, the longest of the ascending `lengths` that it fills, or else 0.

    It counts frames as `MediaInfo.windows` does. Unknown durations are shared out as the usable ones are.
    """
    known = ~np.isnan(durations)
    frames = np.maximum(1, np.ceil((durations[known] - TIME_EPSILON) * fps))
    longest = np.zeros(len(durations), np.int32)
    longest[known] = np.array([0, *lengths])[np.searchsorted(lengths, frames, side="right")]
    longest[~known] = np.resize(longest[longest > 0], len(durations) - len(frames))
    return longest
