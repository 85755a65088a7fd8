"""Line charts as inline SVG."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .markup import Markup, tag
from .records import Curve

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 190, 52, 16, 8, 22
MOST_POINTS, MOST_DOTS = 300, 40
LOG_RANGE = 20  # a curve whose highest value is this many times its lowest has a logarithmic axis
# Okabe and Ito's colours, which stay apart for colour-blind readers. Further runs are dashed.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")


def colour(run: int) -> str:
    return COLOURS[run % len(COLOURS)]


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def chart(title: str, curves: Sequence[Curve], names: Sequence[str], may_be_log: bool) -> Markup:
    """`curves` has one for each run, which may be empty."""
    shown = [_thinned(curve) for curve in curves]
    values = [value for curve in shown for _, value in curve]
    is_log = may_be_log and min(values) > 0 and max(values) > LOG_RANGE * min(values)
    level: Callable[[float], float] = math.log10 if is_log else float
    low, high = level(min(values)), level(max(values))
    margin = 0.05 * (high - low) if high - low > 1e-9 * abs(high) + 1e-100 else max(0.1 * abs(high), 1e-6)
    low, high, end = low - margin, high + margin, max(1, *(step for curve in curves for step, _ in curve))

    def x(step: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * step / end, 1)

    def y(value: float) -> float:
        return round(TOP + (HEIGHT - TOP - BOTTOM) * (high - level(value)) / (high - low), 1)

    parts = []
    for value in _log_ticks(low, high) if is_log else _ticks(low, high):
        parts.append(tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y(value), y2=y(value)))
        parts.append(tag("text", number(value), x=LEFT - 6, y=y(value) + 4, text_anchor="end"))
    for step in filter(float.is_integer, _ticks(0, end)):
        parts.append(tag("text", f"{step:,.0f}", x=x(step), y=HEIGHT - 6, text_anchor="middle"))
    for run, curve in enumerate(shown):
        points = " ".join(f"{x(step)},{y(value)}" for step, value in curve)
        dashes = "5 3" if run >= len(COLOURS) else "none"
        line = tag(
            "polyline", tag("title", names[run]), points=points, stroke=colour(run), stroke_dasharray=dashes
        )
        parts += [line] * bool(curve)
        for step, value in curve if len(curve) <= MOST_DOTS else ():
            hint = tag("title", f"{names[run]}, step {step:,.0f}: {number(value)}")
            parts.append(tag("circle", hint, cx=x(step), cy=y(value), r=2.5, fill=colour(run)))
    drawing = tag("svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=f"{title} by step")
    return tag("figure", tag("figcaption", title, tag("small", " log scale" * is_log)), drawing)


def _thinned(curve: Curve) -> Curve:
    """The means of runs of neighbouring points."""
    if len(curve) <= MOST_POINTS:
        return curve
    size = -(-len(curve) // MOST_POINTS)
    return [
        tuple(np.mean(curve[start : start + size], axis=0).tolist()) for start in range(0, len(curve), size)
    ]


def _ticks(low: float, high: float) -> list[float]:
    """A few round values in the range."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [gap * n for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(low), math.ceil(high) + 1, max(1, round((high - low) / 5)))
    values = (factor * 10.0**power for power in powers for factor in ((1, 3) if high - low < 3 else (1,)))
    return [value for value in values if low <= math.log10(value) <= high]
