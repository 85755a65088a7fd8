"""The axes and points of a line chart, which `templates/parts.html` draws as SVG."""

import math
from collections.abc import Callable, Sequence

from ..evaluation.scores import OF_TEACHER
from .curves import Curve
from .marks import Mark
from .records import Run

LOG_RANGE = 20  # a curve whose highest value is this many times its lowest has a logarithmic axis


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


class Chart:
    """The curve named `title`, of each run that has it, with that run's marks and its teacher's value."""

    WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 190, 52, 16, 8, 22
    MOST_DOTS = 40
    LABEL_ROOM = 34  # marks that are closer together share a label

    def __init__(self, title: str, runs: Sequence[Run], marks: Sequence[Mark], may_be_log: bool) -> None:
        self.title = title
        self.curves = [(run, run.curves[title]) for run in runs if title in run.curves]
        self.marks = [mark for mark in marks if title in mark.run.curves]
        values = [value for _, curve in self.curves for each in curve for value in (each.low, each.high)]
        taught = title + OF_TEACHER
        self.levels = [(run, run.curves[taught].last_value) for run in runs if taught in run.curves]
        values += [value for _, value in self.levels]
        self.is_log = may_be_log and min(values) > 0 and max(values) > LOG_RANGE * min(values)
        self._level: Callable[[float], float] = math.log10 if self.is_log else float
        low, high = self._level(min(values)), self._level(max(values))
        margin = 0.05 * (high - low) if high - low > 1e-9 * abs(high) + 1e-100 else max(0.1 * abs(high), 1e-6)
        self._low, self._high = low - margin, high + margin
        ends = (max(curve.last_step, *(each.step for each in curve)) for _, curve in self.curves)
        self._end = max(1, *ends, *(mark.step for mark in self.marks))

    def x(self, step: float) -> float:
        return round(self.LEFT + (self.WIDTH - self.LEFT - self.RIGHT) * step / self._end, 1)

    def y(self, value: float) -> float:
        share = (self._high - self._level(value)) / (self._high - self._low)
        return round(self.TOP + (self.HEIGHT - self.TOP - self.BOTTOM) * share, 1)

    def points(self, curve: Curve) -> str:
        return " ".join(f"{self.x(each.step)},{self.y(each.value)}" for each in curve)

    def band(self, curve: Curve) -> str:
        """The outline of the highest and the lowest values."""
        highs, lows = [(each.step, each.high) for each in curve], [(each.step, each.low) for each in curve]
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in highs + lows[::-1])

    def mark_labels(self) -> list[tuple[float, str]]:
        """The place and the text of each: a mark's number, or the range of its close neighbours' numbers."""
        groups: list[list[Mark]] = []
        for mark in self.marks:
            if not groups or self.x(mark.step) - self.x(groups[-1][0].step) >= self.LABEL_ROOM:
                groups.append([])
            groups[-1].append(mark)
        return [
            (self.x(first.step), f"{first.number}-{rest[-1].number}" if rest else str(first.number))
            for first, *rest in groups
        ]

    def value_ticks(self) -> list[float]:
        return (_log_ticks if self.is_log else _ticks)(self._low, self._high)

    def step_ticks(self) -> list[float]:
        return list(filter(float.is_integer, _ticks(0, self._end)))


def _ticks(low: float, high: float) -> list[float]:
    """A few round values in the range."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [gap * n for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(low), math.ceil(high) + 1, max(1, round((high - low) / 5)))
    values = (factor * 10.0**power for power in powers for factor in ((1, 3) if high - low < 3 else (1,)))
    return [value for value in values if low <= math.log10(value) <= high]
