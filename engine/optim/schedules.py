"""Learning-rate schedules: pure functions of the step, which scale each parameter group's own rate."""

import math
from collections.abc import Callable
from typing import Annotated

from pydantic import Field, NonNegativeInt

from ...utils.registry import SCHEDULE

#: `(updates made so far, total updates) -> factor` for the next update.
Schedule = Callable[[int, int], float]
Factor = Annotated[float, Field(ge=0, le=1)]


def _schedule(
    shape: Callable[[float], float], steps: int, ratio: float, start: float, final: float
) -> Schedule:
    """A linear warm-up from `start` to 1, then `shape`, which falls from 1 to 0, scaled to end at `final`.

    The warm-up takes `steps` updates, or if that is 0, the share `ratio` of the run.
    """

    def factor(step: int, total: int) -> float:
        warmup = steps or math.ceil(round(ratio * total, 9))
        if step < warmup:
            return start + (1 - start) * (step + 1) / warmup
        return final + (1 - final) * shape((step - warmup) / max(1, total - warmup))

    return factor


@SCHEDULE.register_function()
def constant(
    warmup_steps: NonNegativeInt = 0, warmup_ratio: Factor = 0.0, start_factor: Factor = 0.0
) -> Schedule:
    return _schedule(lambda done: 1.0, warmup_steps, warmup_ratio, start_factor, 1.0)


def _decaying(shape: Callable[[float], float]) -> Callable[..., Schedule]:
    def build(
        warmup_steps: NonNegativeInt = 0,
        warmup_ratio: Factor = 0.0,
        start_factor: Factor = 0.0,
        final_factor: Factor = 0.0,
    ) -> Schedule:
        return _schedule(shape, warmup_steps, warmup_ratio, start_factor, final_factor)

    return build


SCHEDULE.register_function("linear")(_decaying(lambda done: 1 - done))
SCHEDULE.register_function("cosine")(_decaying(lambda done: (1 + math.cos(math.pi * done)) / 2))
