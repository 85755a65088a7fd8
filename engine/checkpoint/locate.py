"""Finds what a command's RUN means: a checkpoint, an export, or a run's best or latest, here or at a URL."""

import json
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import Tensor

from ...utils.errors import UserError
from ...utils.storage.remote import Remote
from ...utils.storage.urls import check_url, is_url
from ...utils.weights import SUFFIXES, diffusers_files, open_state
from ..mirror.marks import MARK, Mark, source_of
from ..mirror.mirror import sealed_checkpoints
from ..run_folder import CONFIG
from .downloads import download
from .stored import (
    INFO,
    MANIFEST,
    Checkpoint,
    Damaged,
    Export,
    Stored,
    checkpoint_name,
    list_checkpoints,
    newest_whole,
    read_manifest,
)

log = logging.getLogger(__name__)

Place = str | os.PathLike[str]


def open_stored(place: Place) -> Stored:
    """The checked checkpoint or export that a path or a URL stands for."""
    if not (path := local_path(place)).is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise UserError(f"{place}: {problem}; give a run folder, a checkpoint folder or an export")
    if (path / MANIFEST).exists() or (path / ".metadata").exists():
        return _checked(path)
    if not (path / CONFIG).exists() and not (path / "checkpoints").exists():
        raise UserError(f"{place}: is not a run folder, a checkpoint folder or an export")
    names = [folder.name for folder in list_checkpoints(path)]
    has_mirror = bool(Mark.read(path).url)
    return _default(place, names, lambda name: _checked(path / "checkpoints" / name), has_mirror)


def read_weights(place: Place) -> dict[str, Tensor]:
    """The default weights of a run, a checkpoint or an export, or those of a file or a diffusers folder."""
    path = local_path(place)
    return open_stored(path).weights() if path.is_dir() and not diffusers_files(path) else open_state(path)


def local_path(place: Place) -> Path:
    """A path as it is, or a copy of what a URL names. Of a run, that is the checkpoint that commands use."""
    if not (isinstance(place, str) and is_url(place)):
        return Path(place)
    check_url(place, "RUN")
    remote = Remote(place.rstrip("/"))
    try:
        if not (entry := remote.info()).is_folder:
            return download(remote.parent, {remote.name: entry}, remote) / remote.name
    except FileNotFoundError:
        raise UserError(f"{place}: does not exist") from None
    if names := sealed_checkpoints(remote):
        return _downloaded_default(remote, names).folder
    if not _holds_weights(entries := remote.children()):
        problem = "has no sealed checkpoint" if MARK in entries else "is no run, and holds no weights"
        raise UserError(f"{place}: {problem}")
    return download(remote, remote.files(), remote)


def _downloaded_default(run: Remote, names: list[str]) -> Stored:
    def fetch(name: str) -> Stored:
        source = run / "checkpoints" / name
        (checkpoint := Checkpoint(download(source, source.files(), run), source)).verify()
        return checkpoint

    try:  # the latest need not be downloaded to learn that another is the best
        best_step = json.loads((run / "checkpoints" / names[0] / INFO).read_bytes())["progress"]["best_step"]
    except (FileNotFoundError, ValueError, KeyError):  # checking it below says what is wrong
        best_step = None
    if best_step is not None and checkpoint_name(best_step) in names:
        return _best(run, names, fetch, checkpoint_name(best_step))
    return _default(run, names, fetch)


def _default(
    run: object, names: list[str], check: Callable[[str], Stored], has_mirror: bool = False
) -> Stored:
    latest, faults = newest_whole(run, names, check)
    for fault in faults:
        log.warning("%s. Using an earlier checkpoint", fault)
    best_step = latest.info["progress"]["best_step"]
    if best_step is None or (best := checkpoint_name(best_step)) == latest.folder.name:
        return latest
    if best not in names and not has_mirror:  # the run was resumed into this folder from another
        log.warning("The best checkpoint, of step %d, is not in %s. Using the latest", best_step, run)
        return latest
    return _best(run, names, check, best)


def _best(run: object, names: list[str], check: Callable[[str], Stored], best: str) -> Stored:
    """Another checkpoint is not what was asked for, so none takes a damaged one's place unasked."""
    try:
        return check(best)
    except Damaged as fault:
        try:
            whole = newest_whole(run, [name for name in names if name != best], check)[0].folder.name
        except UserError:
            raise Damaged(f"{fault}. It is the run's best checkpoint, and no other is whole") from None
        raise Damaged(
            f"{fault}. It is the run's best checkpoint. The latest whole one is {run}/checkpoints/{whole}: "
            "give that instead"
        ) from None


def _checked(folder: Path) -> Stored:
    """A machine's own run folder may lack parts, or a whole checkpoint, that the run's mirror has."""
    (checkpoint := Checkpoint(folder, source_of(folder))).fetch_manifest()
    stored = Export(folder) if read_manifest(folder)["format"] == Export.FORMAT else checkpoint
    stored.verify()
    return stored


def _holds_weights(names: Iterable[str]) -> bool:
    """Whether a folder with these entries is a checkpoint, an export, a pipeline, a network or adapters."""
    return any(name in (MANIFEST, "model_index.json") or name.lower().endswith(SUFFIXES) for name in names)
