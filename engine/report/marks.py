"""The steps at which the runs of a page continued with other settings."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from ...utils.storage.urls import without_secrets
from .records import Run


class Mark(NamedTuple):
    number: int  # among the marks of the page, in the order of their steps
    run: Run
    step: int  # the last one under the old settings
    settings: list[tuple[str, str, str]]  # each one's key, its old value and its new one


def marks_of(runs: Sequence[Run]) -> list[Mark]:
    found: dict[tuple[int, Run], list[tuple[str, str, str]]] = {}
    for run in runs:
        for change in run.changes:
            setting = str(change.get("key", "")), as_text(change.get("old")), as_text(change.get("new"))
            found.setdefault((change["step"], run), []).append(setting)
    places = sorted(found, key=lambda place: place[0])
    return [Mark(number, run, step, found[step, run]) for number, (step, run) in enumerate(places, 1)]


def as_text(value: object) -> str:
    """A config's value, for a page that may be mailed."""
    return without_secrets(json.dumps(value, ensure_ascii=False, default=str))
