"""Names unreadable rows once, lists them in the run folder, and stops a run that has too many."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...utils.errors import UserError
from ..distributed.world import World
from ..run_folder import REJECTED, append_json_lines, keep_json_lines
from .loader import MicroBatch, Rejection

log = logging.getLogger(__name__)

NAMED_IN_LOG = 100
# The share is judged on at least this many samples, and starts afresh after that many, so that
# neither an unlucky first batch nor weeks of good ones decide it.
MIN_SAMPLES, MAX_SAMPLES = 64, 4096


class Rejects:
    def __init__(self, run_dir: Path, max_rate: float, world: World) -> None:
        self._path, self._max_rate, self._world = run_dir / REJECTED, max_rate, world
        self._known: set[str] = world.on_main(lambda: set(map(_identity, keep_json_lines(self._path))))
        self._fresh: dict[str, Rejection] = {}
        self._samples = self._failures = 0.0

    def count(self, micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
        """This rank's counts for an update. `settle` takes their sums over the ranks."""
        self.note([rejection for micro in micro_batches for rejection in micro.rejected])
        return {
            "samples": sum(len(micro.rows) for micro in micro_batches),
            "failures": sum(micro.failures for micro in micro_batches),
            "fresh_rejections": len(self._fresh),
        }

    def note(self, rejections: Sequence[Rejection]) -> None:
        by_row = {_identity(_line(rejection)): rejection for rejection in rejections}
        self._fresh |= {key: rejection for key, rejection in by_row.items() if key not in self._known}

    def settle(self, totals: Mapping[str, float]) -> None:
        if totals["fresh_rejections"]:
            self.publish()
        self._samples += totals["samples"]
        self._failures += totals["failures"]
        if self._failures > self._max_rate * max(self._samples, MIN_SAMPLES):
            raise UserError(
                f"{self._failures:.0f} of the last {self._samples:.0f} samples were unreadable, more than "
                f"data.max_failure_rate ({self._max_rate:g}). They are listed in {self._path}"
            )
        if self._samples >= MAX_SAMPLES:
            self._samples = self._failures = 0.0

    def publish(self) -> None:
        """Report what any rank has noted. A collective."""
        fresh = {key: one for found in self._world.gather(self._fresh) for key, one in found.items()}
        self._fresh = {}
        for key, (name, reason, _) in fresh.items():
            self._known.add(key)
            if len(self._known) <= NAMED_IN_LOG:
                log.warning("Left out %s: %s", name, reason)
            elif len(self._known) == NAMED_IN_LOG + 1:
                log.warning("Further unreadable files are listed only in %s", self._path)
        if fresh and self._world.is_main:
            append_json_lines(self._path, map(_line, fresh.values()))


def _line(rejection: Rejection) -> dict[str, Any]:
    return {"path": rejection.name, **rejection.fields, "reason": rejection.reason}


def _identity(line: Mapping[str, Any]) -> str:
    """What tells a row from the others of its file, whatever its reason."""
    return json.dumps({**line, "reason": None}, sort_keys=True)
