"""The settings that a run's resumes changed, as its folder tells them."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..run_folder import CHANGES, LOG, read_json_lines

_RESUMING = re.compile(r"\S+ \S+ INFO Resuming from step (\d+): ")
_CHANGED = re.compile(r"\S+ \S+ INFO Changed since then: (.+?): (.*)")
_TRAINING = re.compile(r"\S+ \S+ INFO Training .* to step \d+, on ")


def read_changes(folder: Path) -> list[dict[str, Any]]:
    """Each has a `step`, a `key`, and its `old` and `new` value. The first release only logged them."""
    if (folder / CHANGES).exists() or not (folder / LOG).exists():
        return list(read_json_lines(folder / CHANGES, "step"))
    with (folder / LOG).open(encoding="utf-8", errors="replace") as lines:
        return _logged(lines)


def _logged(lines: Iterable[str]) -> list[dict[str, Any]]:
    """A start logs the step that it resumes, if any, then its changes, and then that it trains."""
    changes: list[dict[str, Any]] = []
    step, announced = 0, list[dict[str, Any]]()
    for line in lines:
        if found := _RESUMING.match(line):
            step, announced = int(found[1]), []
        elif (found := _CHANGED.match(line)) and (values := _values(found[2])):
            announced.append({"step": step, "key": found[1]} | values)
        elif _TRAINING.match(line):
            changes = [change for change in changes if change["step"] < step] + announced
            step, announced = 0, []
    return changes


def _values(text: str) -> dict[str, Any] | None:
    """Of `OLD -> NEW`, where each is JSON and may hold such an arrow itself."""
    try:
        old, end = json.JSONDecoder().raw_decode(text)
        return {"old": old, "new": json.loads(text[end:].removeprefix(" -> "))}
    except ValueError:  # a kill cut the line short, so that start never trained
        return None
