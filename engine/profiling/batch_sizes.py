"""`data.batch_sizes=auto`: sizes that fit in memory and take equal time, so that no rank waits."""

import itertools
import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from .out_of_memory import advising_on_memory
from .trials import Trials

log = logging.getLogger(__name__)

LONG_ENOUGH = 2.0  # seconds of a micro-batch at which an update's fixed costs no longer matter
BALANCED = 0.03  # the spread of times, as a share of the longest, that ends the search
CORRECTIONS, ROUNDS = 3, 5
TO_FIT = "That was a trial of data.batch_sizes=auto. Lower data.max_batch_size or train.memory_gb"


class Curve(NamedTuple):
    """One frame count's time by batch size: straight between the sizes measured, and beyond the last two."""

    sizes: list[int]
    seconds: list[float]
    most: int  # the largest batch that fits

    def time(self, size: int) -> float:
        if size > self.sizes[-1]:
            return self.seconds[-1] + (size - self.sizes[-1]) * self.slope()
        return float(np.interp(size, self.sizes, self.seconds))

    def slope(self) -> float:
        """Seconds for one more sample."""
        mean = self.seconds[-1] / self.sizes[-1]
        if len(self.sizes) == 1:
            return mean
        last = (self.seconds[-1] - self.seconds[-2]) / (self.sizes[-1] - self.sizes[-2])
        return max(last, mean / 4)  # noise can make the last stretch flat

    def nearest(self, seconds: float) -> int:
        """The size that takes about this long. Of equal ones, the largest."""
        return min(range(self.most, 0, -1), key=lambda size: abs(self.time(size) - seconds))


def choose_batch_sizes(trials: Trials, largest: int) -> dict[str, int]:
    """Measure real passes, on all ranks together. The model is left as it was."""
    log.info("Measuring batch sizes")
    # Each size would be compiled, and tuned by cuDNN, for one use.
    is_tuned, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    with torch.compiler.set_stance("force_eager"), advising_on_memory(TO_FIT):
        curves = {frames: _measure(trials, frames, largest) for frames in trials.frame_counts}
        sizes, times = _corrected(trials, curves, plan(curves))
    torch.backends.cudnn.benchmark = is_tuned
    log.info(
        "Batch sizes: %s. Their times differ by %.0f%%",
        ", ".join(f"{size} for {frames} frames ({times[frames]:.3g} s)" for frames, size in sizes.items()),
        100 * spread(times),
    )
    return {str(frames): size for frames, size in sizes.items()}


def plan(curves: Mapping[int, Curve]) -> dict[int, int]:
    """The largest sizes that balance. The costliest bucket has the coarsest steps, so the rest follow it."""
    lead = _lead(curves)
    limit = min(LONG_ENOUGH, *(curve.time(curve.most) for curve in curves.values()))
    top = curves[lead].nearest(limit)
    plans = [
        {frames: curve.nearest(curves[lead].time(size)) for frames, curve in curves.items()} | {lead: size}
        for size in range(top, top // 2, -1)
    ]
    return min(
        plans, key=lambda sizes: max(BALANCED, spread({f: curves[f].time(n) for f, n in sizes.items()}))
    )


def spread(times: Mapping[int, float]) -> float:
    return 1 - min(times.values()) / max(times.values())


def _lead(curves: Mapping[int, Curve]) -> int:
    return max(curves, key=lambda frames: curves[frames].slope())


def _measure(trials: Trials, frames: int, cap: int) -> Curve:
    """Double the batch while it is expected to fit. If one does not after all, the one before is the most."""
    sizes, seconds, peaks = [1], [], [trials.memory(frames, 1)]
    while True:
        seconds.append(trials.times({frames: sizes[-1]}, rounds=2)[frames])
        # Until two sizes tell them apart, the gradients count as if each sample had its own.
        each = max(peaks[-1] - peaks[-2], 1) / (sizes[-1] - sizes[-2]) if len(sizes) > 1 else peaks[-1]
        room = math.floor((trials.room - peaks[-1]) / max(each, 1))
        most = max(1, min(cap, sizes[-1] + room))
        if most <= sizes[-1] or (seconds[-1] >= LONG_ENOUGH and len(sizes) > 1):
            break
        size = min(most, 2 * sizes[-1])
        if (peak := trials.memory(frames, size)) == math.inf:
            log.info("%d samples of %d frames do not fit in memory", size, frames)
            most = sizes[-1]
            break
        sizes.append(size)
        peaks.append(peak)
    if room < 0 and len(sizes) == 1:
        log.warning(
            "One sample of %d frames may not fit in memory; try train.activation_checkpointing=full", frames
        )
    return Curve(sizes, list(itertools.accumulate(seconds, max)), most)


def _corrected(
    trials: Trials, curves: Mapping[int, Curve], sizes: dict[int, int]
) -> tuple[dict[int, int], dict[int, float]]:
    """Time the buckets in turns, which cancels a machine's drift, and move the sizes towards each other."""
    lead = _lead(curves)
    tried: list[tuple[dict[int, int], dict[int, float]]] = []
    while len(tried) < CORRECTIONS and sizes not in [earlier for earlier, _ in tried]:
        sizes = {frames: _fitting(trials, frames, size, curves[frames]) for frames, size in sizes.items()}
        times = trials.times(sizes, ROUNDS if len(sizes) > 1 else 1)
        tried.append((sizes, times))
        if spread(times) <= BALANCED:
            break
        # The others follow the lead as far as they fit, and then the lead follows them.
        reach = [times[f] + (curve.most - sizes[f]) * curve.slope() for f, curve in curves.items()]
        goal = min(times[lead], *reach)
        sizes = {
            frames: max(1, min(curve.most, sizes[frames] + round((goal - times[frames]) / curve.slope())))
            for frames, curve in curves.items()
        }
    return min(tried, key=lambda attempt: spread(attempt[1]))


def _fitting(trials: Trials, frames: int, size: int, curve: Curve) -> int:
    """`size`, or the largest that was measured if it lies beyond that and runs out of memory."""
    fits = size <= curve.sizes[-1] or trials.memory(frames, size) < math.inf
    return size if fits else curve.sizes[-1]
