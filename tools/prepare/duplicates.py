"""Finds shots that repeat another, also at another size, frame rate, quality, brightness or length.

A shot's print is its picture without bars, tiny and grey, at a fixed rate. Hashes of the prints name a few
suspects for each shot, so the work grows with the footage and not with its square. A suspect is a repeat
only if it also moves in the same way, which another take from the same camera does not.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ...utils.media.picture import Pixels
from ...utils.progress import note_progress
from .steady import Floats

PRINT_SIDE, PRINT_RATE = 16, 24

_COVERED = 0.6  # of a shot must be found in others
_KEY_BITS, _KEYS = 20, 6  # of each of a frame's two hashes
_PER_KEY, _SUSPECTS = 16, 6
_LEAST_OVERLAP = PRINT_RATE * 3 // 4
_ALIKE, _BEYOND_DOUBT = 0.84, 0.96  # correlations


def _cosines() -> Floats:
    """The 63 lowest frequencies of a print's DCT but for the mean, as in a perceptual hash: [pixels, 63]."""
    waves = np.cos(np.pi * np.outer(np.arange(PRINT_SIDE) + 0.5, np.arange(8)) / PRINT_SIDE)
    return np.asarray(np.kron(waves, waves)[:, 1:], np.float32)


_COSINES = _cosines()
_PICKS = (np.arange(_KEYS)[:, None] * 11 + np.arange(_KEY_BITS) * np.array([[1, 2, 4, 5, 8, 10]]).T) % 63


class Repeat(NamedTuple):
    shot: int
    original: int
    similarity: float


def make_print(luma: Floats, times: NDArray[np.floating], box: tuple[float, float, float, float]) -> Pixels:
    """From thumbnails at these `times`, and the picture's x, y, width and height in them."""
    moments = np.arange(times[0], times[-1] + 1e-6, 1 / PRINT_RATE)
    # The rim is left out, where bars have bled in and where copies are cropped a little.
    x, y, width, height = box
    fine = 2 * PRINT_SIDE
    steps = (0.06 + 0.88 * (np.arange(fine) + 0.5) / fine).astype(np.float32)
    across, down = np.meshgrid(x + width * steps - 0.5, y + height * steps - 0.5)
    shown = luma[np.searchsorted(times, moments + 1e-6) - 1]
    frames = np.stack([cv2.remap(frame, across, down, cv2.INTER_LINEAR) for frame in shown])
    frames = frames.reshape(-1, PRINT_SIDE, 2, PRINT_SIDE, 2).mean(axis=(2, 4))
    return np.asarray(frames.round().reshape(len(frames), -1), np.uint8)


def find_repeats(
    rates: Sequence[float],
    print_of: Callable[[int], Pixels],
    least: float,
    is_better: Callable[[int, int], bool],
) -> Iterator[Repeat]:
    """Among shots of these frame `rates`.

    Of two that repeat each other the first stays, unless it is an excerpt of the other, or that is better.
    """
    index, gone = _Index(len(rates), print_of), np.zeros(len(rates), bool)
    for shot, rate in enumerate(rates):
        note_progress()
        own, replaced = _normalised(print_of(shot)), []
        covered = np.zeros(len(own), bool)
        for other in index.suspects(own, shot, gone):
            match = _match(own, _normalised(print_of(other)), rate / rates[other])
            if match.similarity < least:
                continue
            if match.share > 0.8:
                replaced.append(Repeat(other, shot, match.similarity))
            if match.share <= 0.8 or not is_better(shot, other):
                covered[match.overlap] = True
            if covered.mean() >= _COVERED:
                replaced = [Repeat(shot, other, match.similarity)]
                break
        gone[[repeat.shot for repeat in replaced]] = True
        yield from replaced


class _Match(NamedTuple):
    overlap: slice
    """The frames of one print that lie on the other."""
    share: float
    """Of the other."""
    similarity: float


def _match(own: Floats, theirs: Floats, speed: float) -> _Match:
    """A copy at another frame rate keeps the times, or keeps the frames and so plays at that `speed`."""
    matches = []
    for pace in (1.0, speed) if 0.02 < abs(math.log(speed)) < 1 else (1.0,):
        played = theirs[np.arange(0.5, len(theirs), pace).astype(int)]
        overlap, similarity = _compare(own, played)
        matches.append(_Match(overlap, (overlap.stop - overlap.start) / len(played), similarity))
    return max(matches, key=lambda match: match.similarity)


class _Index:
    def __init__(self, count: int, print_of: Callable[[int], Pixels]) -> None:
        entries = [np.zeros(0, np.uint64)]
        for shot in range(count):
            note_progress()
            keys = _keys(_normalised(print_of(shot)))
            step = min(PRINT_RATE // 2, max(1, len(keys) // 6))
            entries.append(np.unique(keys[step // 2 :: step]) << np.uint64(32) | np.uint64(shot))
        self._entries = np.concatenate(entries)
        self._entries.sort()

    def suspects(self, own: Floats, shot: int, gone: NDArray[np.bool_]) -> Sequence[int]:
        """The earlier shots that share the most keys with this one. A key that few have counts for more."""
        keys = np.unique(_keys(own)) << np.uint64(32)
        first, end = (np.searchsorted(self._entries, keys | np.uint64(last)) for last in (0, shot))
        key, place = np.nonzero(np.arange(_PER_KEY) < (end - first)[:, None])
        shots = (self._entries[first[key] + place] & np.uint64(2**32 - 1)).astype(np.int64)
        stays = ~gone[shots]
        found, which = np.unique(shots[stays], return_inverse=True)
        votes = np.bincount(which, 1 / np.sqrt(end - first)[key[stays]])
        return [int(other) for other in found[np.argsort(-votes, kind="stable")[:_SUSPECTS]]]


def _normalised(pixels: Pixels) -> Floats:
    """Each frame with a mean of 0 and a length of 1."""
    frames = pixels - pixels.mean(axis=1, keepdims=True, dtype=np.float32)
    return np.asarray(frames / np.maximum(np.linalg.norm(frames, axis=1, keepdims=True), 1), np.float32)


def _keys(frames: Floats) -> NDArray[np.uint64]:
    """Bits from the hashes of each frame and of its change in the next half second: [frames, keys]."""
    waves = frames @ _COSINES
    later = waves[np.minimum(np.arange(len(waves)) + PRINT_RATE // 2, len(waves) - 1)]
    bits = np.concatenate([waves[:, _PICKS] > 0, (later - waves)[:, _PICKS] > 0], axis=1)
    return np.asarray(bits @ (1 << np.arange(_KEY_BITS)) + (np.arange(2 * _KEYS) << _KEY_BITS), np.uint64)


def _compare(own: Floats, theirs: Floats) -> tuple[slice, float]:
    """The frames of `own` that lie on `theirs` where the two fit best, and how alike their changes are."""
    diagonal = (np.arange(len(theirs)) - np.arange(len(own))[:, None] + len(own) - 1).ravel()
    lengths = np.bincount(diagonal)
    fit = np.bincount(diagonal, (own @ theirs.T).ravel()) / lengths
    # Where a movement repeats, a short overlap may fit a little better than the true one.
    misfit = np.where(lengths < min(_LEAST_OVERLAP, lengths.max()), np.inf, (1.001 - fit) / lengths)
    shift = (best := int(np.argmin(misfit))) - len(own) + 1
    overlap = slice(max(0, -shift), min(len(own), len(theirs) - shift))
    if fit[best] < _ALIKE:
        return overlap, 0.0
    pair = own[overlap], theirs[overlap.start + shift : overlap.stop + shift]
    similarity = _correlation(*map(_changes, pair))
    # Another person may make the same gesture. A copy that is cropped a little has other edges too.
    return overlap, similarity if similarity > _BEYOND_DOUBT or _correlation(
        *map(_edges, pair)
    ) > _ALIKE else 0.0


def _changes(frames: Floats) -> Floats:
    """Smoothed in time, since a copy at another frame rate is up to a frame early or late."""
    changes = frames - frames.mean(axis=0)
    return np.asarray(changes[2:] + changes[1:-1] + changes[:-2])


def _edges(frames: Floats) -> Floats:
    pictures = frames.reshape(-1, PRINT_SIDE, PRINT_SIDE)
    return np.concatenate([np.diff(pictures, axis=axis).ravel() for axis in (1, 2)])


def _correlation(ours: Floats, others: Floats) -> float:
    return float(np.vdot(ours, others) / max(float(np.linalg.norm(ours) * np.linalg.norm(others)), 1e-9))
