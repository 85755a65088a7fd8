"""Records the settings that a resume changed, for the report to mark on the curves."""

import json
import math
from typing import Any

from torch.utils._pytree import tree_map

from ...utils.files import sync, write_text
from ...utils.interfaces.training import Hook, Training
from ...utils.storage.urls import without_secrets
from ..checkpoint.changes import Change, config_changes, why_no_effect
from ..report.changes import beyond_ranks, read_changes
from ..run_folder import CHANGES, append_json_lines
from ..setup.plan import Stage


class ChangeRecord(Hook):
    """`changes.jsonl` has a line for each setting, with the last step that was made under the old value."""

    def __init__(self, stage: Stage, listing: str) -> None:
        """`listing` is the data's fingerprint."""
        self._pending = _changes(stage, listing)

    def before_train(self, training: Training) -> None:
        if training.world.is_main:
            # Later ones were made to steps that are about to be trained again. Even an empty file is
            # written, so that a mirror has one to replace that of a stale folder.
            kept = (line for line in read_changes(training.run_dir) if line["step"] < training.step)
            text = "".join(json.dumps(tree_map(_storable, line)) + "\n" for line in kept)
            write_text(training.run_dir / CHANGES, text)

    def after_step(self, training: Training) -> None:
        """Not before, since a start that dies without an update has changed nothing."""
        if self._pending and training.world.is_main:
            lines = ({"step": training.step - 1} | change._asdict() for change in self._pending)
            append_json_lines(training.run_dir / CHANGES, tree_map(_storable, list(lines)))
            sync(training.run_dir / CHANGES)
        self._pending = []


def _changes(stage: Stage, listing: str) -> list[Change]:
    """Since the checkpoint that `stage` continues."""
    if not (resumed := stage.resumed):
        return []
    changes = [c for c in config_changes(resumed.config, stage.record) if not why_no_effect(c, stage.record)]
    changes = beyond_ranks(changes, resumed.info["micro_batches_per_update"], stage.per_update)
    if (before := resumed.info["listing"]) != listing:
        changes.append(Change("data listing", before, listing))
    return changes


def _storable(value: Any) -> Any:
    """JSON has no infinity, and null would read as a setting that is off."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return without_secrets(value) if isinstance(value, str) else value
