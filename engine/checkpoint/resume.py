"""Decides where a job starts, without ever losing what its run folder holds."""

import itertools
import logging
from functools import partial
from pathlib import Path

from ...utils.config import Config
from ...utils.config.parse import read_yaml
from ...utils.errors import UserError
from ..distributed.world import World
from ..run_folder import CONFIG, METRICS
from .changes import breaks_resume, config_changes
from .stored import Checkpoint, Damaged, list_checkpoints, newest_whole

log = logging.getLogger(__name__)


def find_checkpoint(cfg: Config, world: World) -> Checkpoint | None:
    """The checked checkpoint to continue from, if any. Nothing is written."""
    run_dir, verify = Path(cfg.run_dir), partial(_verify, world=world)
    existing = world.on_main(lambda: list_checkpoints(run_dir))
    if not existing:
        world.on_main(lambda: _protect_records(cfg, run_dir))
    if cfg.resume in ("auto", "none") and not existing:
        return None
    if cfg.resume == "none":
        raise UserError(f"resume: is none, but {run_dir} already holds a run. Choose another run_dir")
    if cfg.resume == "auto":
        checkpoint, faults = newest_whole(run_dir, verify)
        for fault in faults:
            log.warning("%s. Falling back to an earlier checkpoint", fault)
    else:
        checkpoint = _named_checkpoint(Path(cfg.resume), world)
        if existing and checkpoint.folder.resolve() not in map(Path.resolve, existing):
            raise UserError(
                f"resume: {run_dir} already holds a run. "
                "Continue it with resume=auto, or choose another run_dir"
            )
    if refused := [c for c in config_changes(checkpoint.config, cfg) if breaks_resume(c, cfg)]:
        raise UserError(
            f"{checkpoint.folder} belongs to a run that cannot continue with these changes:\n  "
            + "\n  ".join(map(str, refused))
            + "\nUndo them, or choose another run_dir"
        )
    return checkpoint


def _protect_records(cfg: Config, run_dir: Path) -> None:
    """A run that died before its first checkpoint may start again. No other may replace its records."""
    metrics = run_dir / METRICS
    if not metrics.is_file() or not metrics.stat().st_size:
        return
    if not (run_dir / CONFIG).is_file():
        raise UserError(f"run_dir: {run_dir} has a {METRICS} that no run wrote. Choose another folder")
    if other := [c for c in config_changes(read_yaml(run_dir / CONFIG), cfg) if breaks_resume(c, cfg)]:
        raise UserError(f"run_dir: {run_dir} holds another model's records ({other[0]}). Choose another")


def require_same_finished_run(cfg: Config, checkpoint: Checkpoint, fingerprint: str) -> None:
    """Running a finished job again is fine. Asking it for something else must not look like success."""
    step = checkpoint.info["progress"]["step"]
    if cfg.resume != "auto":
        raise UserError(
            f"resume: {checkpoint.folder} is at step {step}, so nothing is left. Raise train.steps"
        )
    is_fit = cfg.task.type == "auto_encoder"  # it is never repeated, whatever the data
    if not is_fit and (checkpoint.info["listing"] != fingerprint or checkpoint.config["seed"] != cfg.seed):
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
    if list_checkpoints(path):
        return newest_whole(path, partial(_verify, world=world))[0]
    checkpoint = Checkpoint(path)
    _verify(checkpoint, world)
    return checkpoint


def _verify(checkpoint: Checkpoint, world: World) -> None:
    fault = None
    try:
        checkpoint.verify(world.rank, world.size)
    except Damaged as error:
        fault = error
    for found in world.gather(fault):
        if found is not None:
            raise found


def announce(cfg: Config, checkpoint: Checkpoint, fingerprint: str) -> None:
    log.info("Resuming from step %d: %s", checkpoint.info["progress"]["step"], checkpoint.folder)
    for change in config_changes(checkpoint.config, cfg):
        if change.key.startswith("auto_encoder.fit_"):
            log.warning("%s has no effect: only a new run_dir fits the autoencoder again", change)
        elif change.key == "model.pretrained" and not cfg.lora:
            log.warning("%s has no effect: the run has its own weights. A new run_dir starts from it", change)
        else:
            log.info("Changed since then: %s", change)
    if checkpoint.info["listing"] != fingerprint:
        log.warning("The data listing has changed since the checkpoint, and with it the order of the samples")


def set_aside_later(run_dir: Path, checkpoint: Checkpoint | None) -> None:
    """Rename the checkpoints after the one resumed from, whose steps are about to be trained again."""
    existing = list_checkpoints(run_dir)
    if checkpoint is None or not existing:
        return
    for folder in itertools.takewhile(lambda path: not path.samefile(checkpoint.folder), existing):
        names = (folder.with_name(f"set_aside_{n}_{folder.name}") for n in itertools.count(1))
        aside = folder.rename(next(name for name in names if not name.exists()))
        log.warning("%s is kept as %s", folder.name, aside)
