"""The settings that a run's resumes changed, as its folder tells them."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.changes import Change
from ..run_folder import CHANGES, LOG, read_json_lines

_RESUMING = re.compile(r"\S+ \S+ INFO Resuming from step (\d+): ")
_CHANGED = re.compile(r"\S+ \S+ INFO Changed since then: (.+?): (.*)")
_TRAINING = re.compile(r"\S+ \S+ INFO Training .* to step \d+, on .*, with (\d+) micro-batches")
_OF_RANKS = ("parallel.nproc", "parallel.shard_size", "parallel.sequence")


def read_changes(folder: Path) -> list[dict[str, Any]]:
    """Each has a `step`, a `key`, and its `old` and `new` value. The first release only logged them."""
    if (folder / CHANGES).exists() or not (folder / LOG).exists():
        return list(read_json_lines(folder / CHANGES, "step"))
    with (folder / LOG).open(encoding="utf-8", errors="replace") as lines:
        starts = _logged_starts(lines)
    return [{"step": start.step} | change._asdict() for start in starts for change in start.changes]


def beyond_ranks(changes: Iterable[Change], size_before: int, size: int) -> list[Change]:
    """All that another number of ranks does to a run is in the size of an update, in micro-batches."""
    ignored = (*_OF_RANKS, "train.grad_accum") if size == size_before else _OF_RANKS
    resized = [] if size == size_before else [Change("micro-batches per update", size_before, size)]
    return [change for change in changes if change.key not in ignored] + resized


class _Start(NamedTuple):
    step: int
    size: int  # of an update
    changes: list[Change]


def _logged_starts(lines: Iterable[str]) -> list[_Start]:
    """Those that led to the curves. Each logs the step that it resumes, its changes, and that it trains."""
    starts: list[_Start] = []
    step, changes = 0, list[Change]()
    for line in lines:
        if found := _RESUMING.match(line):
            step, changes = int(found[1]), []
        elif (found := _CHANGED.match(line)) and (values := _values(found[2])):
            changes.append(Change(found[1], *values))
        elif found := _TRAINING.match(line):
            starts, size = [start for start in starts if start.step < step], int(found[1])
            starts.append(
                _Start(step, size, beyond_ranks(changes, starts[-1].size if starts else size, size))
            )
            step, changes = 0, []
    return starts


def _values(text: str) -> tuple[Any, Any] | None:
    """Of `OLD -> NEW`, where each is JSON and may hold such an arrow itself."""
    try:
        old, end = json.JSONDecoder().raw_decode(text)
        return old, json.loads(text[end:].removeprefix(" -> "))
    except ValueError:  # a kill cut the line short, so that start never trained
        return None
