"""A curve of any length, in a fixed amount of memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

MOST_POINTS = 300


@dataclass(slots=True)
class Stretch:
    """Neighbouring points of a curve. Their extremes are kept, since a mean would hide a spike."""

    count: int
    step_sum: float
    value_sum: float
    low: float
    high: float

    @property
    def step(self) -> float:
        return self.step_sum / self.count

    @property
    def value(self) -> float:
        return self.value_sum / self.count

    def join(self, other: "Stretch") -> Self:
        self.count += other.count
        self.step_sum += other.step_sum
        self.value_sum += other.value_sum
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        return self


class Curve:
    """At most `MOST_POINTS` stretches, whose length doubles whenever there would be more."""

    def __init__(self) -> None:
        self.last_step, self.last_value = 0, 0.0
        self.stretch_length = 1
        self._stretches: list[Stretch] = []

    def __len__(self) -> int:
        return len(self._stretches)

    def __iter__(self) -> Iterator[Stretch]:
        return iter(self._stretches)

    def add(self, step: int, value: float) -> None:
        self.last_step, self.last_value = step, value
        stretches = self._stretches
        if stretches and (last := stretches[-1]).count < self.stretch_length:
            last.count += 1  # as `join` does, but this runs for each number of a million lines
            last.step_sum += step
            last.value_sum += value
            if value < last.low:
                last.low = value
            elif value > last.high:
                last.high = value
            return
        if len(stretches) == MOST_POINTS:
            stretches[:] = map(Stretch.join, stretches[::2], stretches[1::2])
            self.stretch_length *= 2
        stretches.append(Stretch(1, step, value, value, value))
