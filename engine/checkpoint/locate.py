"""Finds what a command's RUN means: a checkpoint, an export, or a run folder's best or latest."""

import logging
from pathlib import Path

from torch import Tensor

from ...utils.errors import UserError
from ...utils.weights import diffusers_files, open_state
from ..run_folder import CONFIG
from .stored import MANIFEST, Checkpoint, Export, Stored, checkpoint_folder, newest_whole, read_manifest

log = logging.getLogger(__name__)


def open_stored(path: Path) -> Stored:
    """The checked checkpoint or export that `path` stands for."""
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise UserError(f"{path}: {problem}; give a run folder, a checkpoint folder or an export")
    if (path / MANIFEST).exists() or (path / ".metadata").exists():
        stored = Export(path) if read_manifest(path)["format"] == Export.FORMAT else Checkpoint(path)
        stored.verify()
        return stored
    if not (path / CONFIG).exists() and not (path / "checkpoints").exists():
        raise UserError(f"{path}: is not a run folder, a checkpoint folder or an export")
    latest, faults = newest_whole(path, Checkpoint.verify)
    for fault in faults:
        log.warning("%s. Using an earlier checkpoint", fault)
    best_step = latest.info["progress"]["best_step"]
    if best_step is None or (best := checkpoint_folder(path, best_step)) == latest.folder:
        return latest
    if not best.exists():  # the run was resumed into this folder from another
        log.warning("The best checkpoint, of step %d, is not in %s. Using the latest", best_step, path)
        return latest
    return open_stored(best)


def read_weights(path: Path) -> dict[str, Tensor]:
    """The default weights of a run, a checkpoint or an export, or those of a file or a diffusers folder."""
    return open_stored(path).weights() if path.is_dir() and not diffusers_files(path) else open_state(path)
