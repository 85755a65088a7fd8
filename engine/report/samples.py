"""Which previews the page embeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from .records import Run

MOST_STEPS = 8
MOST_BYTES = 30 * 10**6  # of all runs' previews; above it, fewer steps are shown


def shown_steps(runs: Sequence[Run]) -> dict[Run, list[int]]:
    return {run: _steps(run, MOST_BYTES // len(runs)) for run in runs}


def by_prompt(shown: Mapping[Run, list[int]]) -> dict[tuple[str, int], dict[Run, dict[int, Path]]]:
    """For each caption and each repeat of it, every run's files by step."""
    prompts: dict[tuple[str, int], dict[Run, dict[int, Path]]] = {}
    for run, steps in shown.items():
        for step in steps:
            captions = [caption for _, caption in run.previews[step]]
            for index, (path, caption) in enumerate(run.previews[step]):
                repeat = captions[:index].count(caption)
                prompts.setdefault((caption, repeat), {}).setdefault(run, {})[step] = path
    return prompts


def _steps(run: Run, budget: int) -> list[int]:
    """Evenly spaced ones, and always the last."""
    steps = list(run.previews)
    for count in range(min(len(steps), MOST_STEPS), 1, -1):
        chosen = [steps[index] for index in np.linspace(0, len(steps) - 1, count).round().astype(int)]
        if sum(path.stat().st_size for step in chosen for path, _ in run.previews[step]) <= budget:
            return chosen
    return steps[-1:]
