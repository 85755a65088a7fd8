"""What `templates/page.html` shows. The page has no script, and its policy forbids loading anything."""

import base64
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

import numpy as np

from ...utils.errors import UserError
from ...utils.files import replacing
from ...utils.pages import templates_beside
from ..evaluation.scores import OF_TEACHER
from ..profiling.speed import MEASURED
from .charts import Chart, number
from .marks import as_text, marks_of
from .records import Run, flattened, is_number, read_runs

MOST_STEPS = 8
MOST_BYTES = 30 * 10**6  # of all runs' previews; above it, fewer steps are shown
GENERATOR = '<meta name="generator" content="Cineloom report">'
SCORE_KEYS = ("name", "step", "value", "samples", "extractor", "clips", "preprocessing")

_CONTROL = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f]")
_templates = templates_beside(__file__)
_templates.tests["run"] = lambda value: isinstance(value, Run)
_templates.filters |= {
    "number": number,
    "whole": "{:,.0f}".format,
    "base64": lambda path: base64.b64encode(path.read_bytes()).decode(),
}


def write_report(folders: Sequence[Path], out: Path) -> None:
    """A file at `out` is replaced only if it is an earlier report."""
    try:
        page = _page(read_runs(folders))
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read: {error.strerror}") from error
    if out.exists() and not (out.is_file() and _is_report(out)):
        raise UserError(f"{out} exists and is no report, so it is not replaced")
    # HTML has no way to write control codes, nor the lone surrogates of a file name that is not UTF-8.
    page = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], page)
    with replacing(out) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="backslashreplace")


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1024)
    return not head or GENERATOR.encode() in head


def _page(runs: list[Run]) -> str:
    names = list(dict.fromkeys(name for run in runs for name in run.curves))
    parts = [name for name in names if re.fullmatch(r"val_loss_(t\d+_\d+|\d+f_.*)", name)]
    main = sorted((n for n in names if n not in (*parts, *MEASURED)), key=lambda n: n in ("lr", "grad_norm"))
    speeds = [name for name in names if name in MEASURED]
    levels = {name + OF_TEACHER for name in names}  # these are drawn in the model's chart
    drawn = [name for name in main if name not in levels]
    shown = {run: _shown_steps(run, MOST_BYTES // len(runs)) for run in runs}
    marks = marks_of(runs)
    return _templates.get_template("page.html").render(
        generator=GENERATOR,
        now=datetime.now().astimezone(),
        runs=runs,
        warnings=[(run, score) for run in runs for score in run.scores if score.get("warning")],
        latest=_latest(runs, main + speeds),
        charts={
            section: [Chart(name, runs, marks, may_be_log=name not in ("lr", *MEASURED)) for name in group]
            for section, group in {"curves": drawn, "held-out": parts, "throughput": speeds}.items()
        },
        marks=marks,
        shown=shown,
        prompts=_by_prompt(shown),
        score_keys=SCORE_KEYS,
        scores=[
            [run, *(number(value) if is_number(value := score.get(key, "")) else value for key in SCORE_KEYS)]
            for run in runs
            for score in run.scores
        ],
        rejected={
            run: [[line.get("path", ""), line.get("reason", "")] for line in run.rejected] for run in runs
        },
        differing=_differing(runs),
    )


def _latest(runs: Sequence[Run], names: Sequence[str]) -> list[list[str]]:
    rows = [
        [n, *(number(run.curves[n].last_value) if n in run.curves else "" for run in runs)] for n in names
    ]
    return [["step", *(f"{run.step:,}" for run in runs)], *rows]


def _differing(runs: Sequence[Run]) -> list[list[str]]:
    """Each config key on which the runs differ, with their values."""
    configs = [flattened(run.config) for run in runs]
    rows = [
        [key, *(as_text(c[key]) if key in c else "" for c in configs)]
        for key in dict.fromkeys(key for config in configs for key in config)
    ]
    return [row for row in rows if len(set(row[1:])) > 1]


def _by_prompt(shown: Mapping[Run, list[int]]) -> dict[tuple[str, int], dict[Run, dict[int, Path]]]:
    """For each caption and each repeat of it, every run's files by step."""
    prompts: dict[tuple[str, int], dict[Run, dict[int, Path]]] = {}
    for run, steps in shown.items():
        for step in steps:
            captions = [caption for _, caption in run.previews[step]]
            for index, (path, caption) in enumerate(run.previews[step]):
                repeat = captions[:index].count(caption)
                prompts.setdefault((caption, repeat), {}).setdefault(run, {})[step] = path
    return prompts


def _shown_steps(run: Run, budget: int) -> list[int]:
    """The steps whose previews are embedded: evenly spaced ones, and always the last."""
    steps = list(run.previews)
    for count in range(min(len(steps), MOST_STEPS), 1, -1):
        chosen = [steps[index] for index in np.linspace(0, len(steps) - 1, count).round().astype(int)]
        if sum(path.stat().st_size for step in chosen for path, _ in run.previews[step]) <= budget:
            return chosen
    return steps[-1:]
