"""Decides where a job starts, without ever losing what its run folder holds."""

import logging
from collections.abc import Iterable
from pathlib import Path

from ...utils.config import Config
from ...utils.config.parse import read_yaml
from ...utils.errors import UserError
from ...utils.interfaces.data import Dataset
from ..distributed.world import World
from ..mirror.marks import source_of
from ..mirror.mirror import Mirror
from ..run_folder import CONFIG, METRICS
from .changes import breaks_resume, config_changes, why_no_effect
from .stored import Checkpoint, Damaged, list_checkpoints, newest_first, newest_whole, set_aside, step_of
from .tensors import shard_owner

log = logging.getLogger(__name__)


def find_checkpoint(cfg: Config, world: World, mirror: Mirror | None = None) -> Checkpoint | None:
    """The checked checkpoint to continue from, if any. Nothing is written but copies from the mirror."""
    run_dir = Path(cfg.run_dir)
    local, sealed = world.on_main(lambda: (_names(run_dir), mirror.sealed() if mirror else []))
    existing = newest_first({*local, *sealed})
    run = mirror.remote if mirror and not local else run_dir

    def checked(name: str) -> Checkpoint:
        if mirror and name in sealed:
            return _verified(mirror.checkpoint(name), world, mirror)
        return _verified(Checkpoint(run_dir / "checkpoints" / name), world)

    if not existing:
        world.on_main(lambda: _protect_records(cfg, run_dir))
    if cfg.resume in ("auto", "none") and not existing:
        return None
    if cfg.resume == "none":
        raise UserError(
            f"resume: is none, but {run} already holds a run. Choose another run_dir{_and_mirror(mirror)}"
        )
    if cfg.resume == "auto":
        checkpoint, faults = newest_whole(run, existing, checked)
        for fault in faults:
            log.warning("%s. Falling back to an earlier checkpoint", fault)
    elif name := world.on_main(lambda: _own_name(Path(cfg.resume), run_dir, existing)):
        checkpoint = checked(name)
    else:
        checkpoint = _named_checkpoint(Path(cfg.resume), world)
        if existing and not _own_name(checkpoint.folder, run_dir, existing):
            raise UserError(
                f"resume: {run} already holds a run. "
                f"Continue it with resume=auto, or choose another run_dir{_and_mirror(mirror)}"
            )
    if refused := [c for c in config_changes(checkpoint.config, cfg) if breaks_resume(c, cfg)]:
        raise UserError(
            f"{checkpoint.folder} belongs to a run that cannot continue with these changes:\n  "
            + "\n  ".join(map(str, refused))
            + f"\nUndo them, or choose another run_dir{_and_mirror(mirror)}"
        )
    return checkpoint


def _and_mirror(mirror: Mirror | None) -> str:
    return " and checkpoint.mirror" if mirror else ""


def _names(run_dir: Path) -> list[str]:
    return [folder.name for folder in list_checkpoints(run_dir)]


def _own_name(path: Path, run_dir: Path, names: list[str]) -> str | None:
    """Which of the run's checkpoints `path` is. The mirror may have it alone."""
    return next(
        (name for name in names if path.resolve() == (run_dir / "checkpoints" / name).resolve()), None
    )


def _protect_records(cfg: Config, run_dir: Path) -> None:
    """A run that died before its first checkpoint may start again. No other may replace its records."""
    metrics = run_dir / METRICS
    if not metrics.is_file() or not metrics.stat().st_size:
        return
    if not (run_dir / CONFIG).is_file():
        raise UserError(f"run_dir: {run_dir} has a {METRICS} that no run wrote. Choose another folder")
    if other := [c for c in config_changes(read_yaml(run_dir / CONFIG), cfg) if breaks_resume(c, cfg)]:
        raise UserError(f"run_dir: {run_dir} holds another model's records ({other[0]}). Choose another")


def tell_of_new_reading(checkpoint: Checkpoint, datasets: Iterable[Dataset]) -> bool:
    """Say how the data reads otherwise than it did for the release that wrote `checkpoint`, if it does."""
    if "reading" in checkpoint.info:
        return False
    if changes := dict.fromkeys(change for dataset in datasets for change in dataset.reading_changes()):
        log.warning(
            "The first release began this run, and its data listing now reads differently, which changes "
            "the samples from here on:\n  %s",
            "\n  ".join(changes),
        )
    return bool(changes)


def require_same_finished_run(cfg: Config, checkpoint: Checkpoint, has_other_rows: bool) -> None:
    """Running a finished job again is fine. Asking it for something else must not look like success."""
    step = checkpoint.info["progress"]["step"]
    if cfg.resume != "auto":
        raise UserError(
            f"resume: {checkpoint.folder} is at step {step}, so nothing is left. Raise train.steps"
        )
    is_fit = cfg.task.type == "auto_encoder"  # it is never repeated, whatever the data
    if not is_fit and (has_other_rows or checkpoint.config["seed"] != cfg.seed):
        raise UserError(
            f"run_dir: {cfg.run_dir} has finished, at step {step}, and its data listing or seed has changed "
            "since. Choose another run_dir, or raise train.steps to go on from there"
        )
    if not is_fit and (changes := config_changes(checkpoint.config, cfg)):
        log.warning(
            "The run has finished, so these changes have no effect:\n  %s\n"
            "A new run_dir starts afresh with them, and a higher train.steps goes on from here",
            "\n  ".join(map(str, changes)),
        )


def _named_checkpoint(path: Path, world: World) -> Checkpoint:
    if not path.is_dir():
        raise UserError(f"resume: no such checkpoint folder: {path}. It takes auto, none or a folder")

    def checked(folder: Path) -> Checkpoint:
        return _verified(Checkpoint(folder, source_of(folder)), world)

    if names := world.on_main(lambda: _names(path)):
        return newest_whole(path, names, lambda name: checked(path / "checkpoints" / name))[0]
    return checked(path)


def _verified(checkpoint: Checkpoint, world: World, mirror: Mirror | None = None) -> Checkpoint:
    """Each rank checks the shards that it would have written, and each folder's keeper the other files."""
    # Who shares the folder of another run, which has a mirror of its own, is not known.
    is_keeper = mirror.is_keeper if mirror else world.is_main or checkpoint.source is not None

    def is_mine(name: str) -> bool:
        owner = shard_owner(name)
        if owner is None:
            return is_keeper
        return owner % world.size == world.rank and not (mirror and mirror.is_glance)

    fault = None
    if is_keeper:
        checkpoint.fetch_manifest()
    world.gather(None)
    try:
        checkpoint.verify(filter(is_mine, checkpoint.digests))
    except Damaged as error:
        fault = error
    for found in world.gather(fault):
        if found is not None:
            raise found
    return checkpoint


def announce(cfg: Config, checkpoint: Checkpoint, has_other_rows: bool) -> None:
    log.info("Resuming from step %d: %s", checkpoint.info["progress"]["step"], checkpoint.folder)
    for change in config_changes(checkpoint.config, cfg):
        if reason := why_no_effect(change, cfg):
            log.warning("%s has no effect: %s", change, reason)
        else:
            log.info("Changed since then: %s", change)
    if has_other_rows:
        log.warning("The data listing has changed since the checkpoint, and with it the order of the samples")


def set_aside_later(run_dir: Path, step: int, mirror: Mirror | None, world: World) -> None:
    """Rename the checkpoints after `step`, which are about to be trained again."""
    if mirror and world.is_main:
        mirror.set_aside_after(step)
    for folder in list_checkpoints(run_dir) if (mirror.is_keeper if mirror else world.is_main) else ():
        if (step_of(folder.name) or 0) > step:
            set_aside(folder)
