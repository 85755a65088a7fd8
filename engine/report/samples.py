"""Each prompt's previews across the steps, embedded in the page."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from .markup import Markup, tag
from .records import Run

MOST_STEPS = 8
MOST_BYTES = 30 * 10**6  # of all runs' previews; above it, fewer steps are shown


def samples(runs: Sequence[Run], labels: Sequence[Markup]) -> Iterator[Markup]:
    """A table for each prompt, with a row for each run that has it."""
    shown = [_steps(run, MOST_BYTES // len(runs)) for run in runs]
    prompts: dict[tuple[str, int], dict[int, dict[int, Path]]] = {}
    for number, run in enumerate(runs):
        for step in shown[number]:
            captions = [caption for _, caption in run.previews[step]]
            for index, (path, caption) in enumerate(run.previews[step]):
                repeat = captions[:index].count(caption)
                prompts.setdefault((caption, repeat), {}).setdefault(number, {})[step] = path
    for (caption, _), by_run in prompts.items():
        yield tag("h3", caption or tag("em", "no caption"), dir="auto")
        for number, files in by_run.items():
            cells = (
                tag("figure", _media(path, caption), tag("figcaption", f"step {step:,}"))
                for step, path in files.items()
            )
            yield tag(
                "div", *[tag("p", labels[number])] * (len(runs) > 1), tag("div", *cells, class_="strip")
            )
    for run, steps in zip(runs, shown, strict=True):
        if len(steps) < len(run.previews):
            yield tag(
                "p", f"{run.name}: {len(steps)} of {len(run.previews)} previews are shown; samples/ has all."
            )


def _steps(run: Run, budget: int) -> list[int]:
    """Evenly spaced ones, and always the last."""
    steps = list(run.previews)
    for count in range(min(len(steps), MOST_STEPS), 1, -1):
        chosen = [steps[index] for index in np.linspace(0, len(steps) - 1, count).round().astype(int)]
        if sum(path.stat().st_size for step in chosen for path, _ in run.previews[step]) <= budget:
            return chosen
    return steps[-1:]


def _media(path: Path, caption: str) -> Markup:
    data = base64.b64encode(path.read_bytes()).decode()
    if path.suffix == ".png":
        return tag("img", src=f"data:image/png;base64,{data}", alt=caption)
    playing = dict.fromkeys(("autoplay", "loop", "muted", "playsinline"), True)
    return tag("video", src=f"data:video/mp4;base64,{data}", aria_label=caption, **playing)
