"""Learning-rate schedules: pure functions of the step, which scale each parameter group's own rate."""

import math
from collections.abc import Callable
from typing import Annotated

from pydantic import Field, NonNegativeInt

from ..utils.registry import SCHEDULE

#: `(updates made so far, total updates) -> factor` for the next update.
Schedule = Callable[[int, int], float]
Factor = Annotated[float, Field(ge=0, le=1)]


def _schedule(shape: Callable[[float], float], warmup_steps: int, start: float, final: float) -> Schedule:
    """A linear warm-up from `start` to 1, then `shape`, which falls from 1 to 0, scaled to end at `final`."""

    def factor(step: int, total: int) -> float:
        if step < warmup_steps:
            return start + (1 - start) * (step + 1) / warmup_steps
        return final + (1 - final) * shape((step - warmup_steps) / max(1, total - warmup_steps))

    return factor


@SCHEDULE.register_function()
def constant(warmup_steps: NonNegativeInt = 0, start_factor: Factor = 0.0) -> Schedule:
    return _schedule(lambda done: 1.0, warmup_steps, start_factor, 1.0)


@SCHEDULE.register_function()
def linear(
    warmup_steps: NonNegativeInt = 0, start_factor: Factor = 0.0, final_factor: Factor = 0.0
) -> Schedule:
    return _schedule(lambda done: 1 - done, warmup_steps, start_factor, final_factor)


@SCHEDULE.register_function()
def cosine(
    warmup_steps: NonNegativeInt = 0, start_factor: Factor = 0.0, final_factor: Factor = 0.0
) -> Schedule:
    return _schedule(
        lambda done: (1 + math.cos(math.pi * done)) / 2, warmup_steps, start_factor, final_factor
    )
