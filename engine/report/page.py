"""What `templates/page.html` shows. The page has no script, and its policy forbids loading anything."""

import base64
import json
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...utils.errors import UserError
from ...utils.files import replacing
from ..profiling.speed import MEASURED
from .charts import Chart, number
from .records import Run, flattened, is_number, read_runs
from .samples import by_prompt, shown_steps

MOST_REJECTED = 200
GENERATOR = '<meta name="generator" content="Cineloom report">'
SCORE_KEYS = ("name", "step", "value", "samples", "extractor", "clips", "preprocessing")

_CONTROL = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f]")
_templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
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
    shown = shown_steps(runs)
    return _templates.get_template("page.html").render(
        generator=GENERATOR,
        now=datetime.now().astimezone(),
        runs=runs,
        latest=_latest(runs, main + speeds),
        charts={
            section: [Chart(name, runs, may_be_log=name not in ("lr", *MEASURED)) for name in group]
            for section, group in {"curves": main, "held-out": parts, "throughput": speeds}.items()
        },
        shown=shown,
        prompts=by_prompt(shown),
        score_keys=SCORE_KEYS,
        scores=[
            [run, *(number(value) if is_number(value := score.get(key, "")) else value for key in SCORE_KEYS)]
            for run in runs
            for score in run.scores
        ],
        rejected={
            run: [[line.get("path", ""), line.get("reason", "")] for line in run.rejected[:MOST_REJECTED]]
            for run in runs
        },
        differing=_differing(runs),
    )


def _latest(runs: Sequence[Run], names: Sequence[str]) -> list[list[str]]:
    rows = [[n, *(number(run.curves[n][-1][1]) if n in run.curves else "" for run in runs)] for n in names]
    return [["step", *(f"{run.step:,}" for run in runs)], *rows]


def _differing(runs: Sequence[Run]) -> list[list[str]]:
    """Each config key on which the runs differ, with their values."""
    configs = [flattened(run.config) for run in runs]
    rows = [
        [key, *(json.dumps(c[key], ensure_ascii=False, default=str) if key in c else "" for c in configs)]
        for key in dict.fromkeys(key for config in configs for key in config)
    ]
    return [row for row in rows if len(set(row[1:])) > 1]
