"""What a run folder holds for the report. It may be read while the run writes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ...utils.config.parse import read_yaml
from ...utils.errors import UserError
from ...utils.storage.urls import without_secrets
from ...utils.text import read_text
from ..run_folder import CONFIG, METRICS, REJECTED, SCORES, read_json_lines, read_previews, settings_of
from .changes import read_changes
from .curves import Curve

MOST_REJECTED = 200

# Okabe and Ito's colours, which stay apart for colour-blind readers. Further runs are dashed.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")


@dataclass(eq=False)
class Run:
    place: int  # among the runs of the page
    name: str
    config: dict[str, Any]
    config_text: str
    curves: dict[str, Curve]
    scores: list[dict[str, Any]]  # of the last evaluation
    rejected: list[dict[str, Any]]  # the first ones
    rejected_count: int
    previews: dict[int, list[tuple[Path, str]]]  # by step: each file, and its caption
    changes: list[dict[str, Any]]  # of its settings, as `read_changes` gives them

    @property
    def colour(self) -> str:
        return COLOURS[self.place % len(COLOURS)]

    @property
    def dashes(self) -> str:
        return "5 3" if self.place >= len(COLOURS) else "none"

    @property
    def step(self) -> int:
        return max((curve.last_step for curve in self.curves.values()), default=0)


def read_runs(paths: Sequence[Path]) -> list[Run]:
    folders = list(dict.fromkeys(map(run_folder_of, paths)))
    return [_read(folders[place], place, name) for place, name in enumerate(_names(folders))]


def run_folder_of(path: Path) -> Path:
    """A checkpoint stands for its run."""
    folder = path.resolve()
    if not folder.is_dir():
        raise UserError(f"{path}: no such run folder")
    if folder.parent.name == "checkpoints" and (folder.parents[1] / CONFIG).is_file():
        return folder.parents[1]
    if not (folder / CONFIG).is_file():
        raise UserError(f"{path}: is no run folder, since it has no {CONFIG}")
    if (folder / "manifest.json").is_file():
        raise UserError(
            f"{path}: an export, or a checkpoint outside its run, has no curves; give the run folder"
        )
    return folder


def _names(folders: Sequence[Path]) -> list[str]:
    """As little of each path as tells them apart."""
    depths = range(1, max(len(folder.parts) for folder in folders) + 1)
    options = ([Path(*folder.parts[-depth:]).as_posix() for folder in folders] for depth in depths)
    return next(names for names in options if len(set(names)) == len(names))


def _read(folder: Path, place: int, name: str) -> Run:
    curves: dict[str, Curve] = defaultdict(Curve)
    for line in read_json_lines(folder / METRICS, "step"):
        step = line.pop("step")
        for key, value in line.items():
            if is_number(value):
                curves[key].add(step, value)
    scores: list[dict[str, Any]] = []
    for score in read_json_lines(folder / SCORES, "step"):
        scores = [*scores, score] if scores and scores[0]["step"] == score["step"] else [score]
    rejected = read_json_lines(folder / REJECTED)
    first_rejected = list(islice(rejected, MOST_REJECTED))
    steps = {int(p.name[5:]): p for p in folder.glob("samples/step_*") if p.name[5:].isdecimal()}
    # A resume from an earlier checkpoint cuts the curves back, and leaves the later previews where they are.
    last = max((curve.last_step for curve in curves.values()), default=math.inf)
    previews = {
        step: found for step in sorted(steps) if step <= last and (found := read_previews(steps[step]))
    }
    return Run(
        place,
        name,
        settings_of(read_yaml(folder / CONFIG)),
        without_secrets(read_text(folder / CONFIG)),
        dict(curves),
        scores,
        first_rejected,
        len(first_rejected) + sum(1 for _ in rejected),
        previews,
        [change for change in read_changes(folder) if curves and change["step"] < last],
    )


def is_number(value: object) -> bool:
    """Whether it can be drawn: not NaN, and not so large that an axis would overflow."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= (
            flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
    return flat
