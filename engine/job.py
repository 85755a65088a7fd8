"""The kinds of job: training, and filling the cache ahead of it."""

import copy
import logging
from collections import Counter
from typing import Any

from ..utils.config import Config
from ..utils.config.specs import build
from ..utils.errors import RunError, UserError
from ..utils.registry import ENGINE
from .data.caching import Caching, open_store
from .distributed.world import World
from .evaluation.scoring import Scoring, measures_training_captions
from .setup.kept_base import keep_base
from .setup.preflight import check_gradient_hooks
from .setup.run import Run, open_run
from .setup.starting_weights import begin
from .setup.wiring import build_trainer
from .signals import stop_requested

log = logging.getLogger(__name__)


def run_engine(cfg: Config, world: World) -> None:
    """The job that `engine` selects. It may change its copy of the config, as VGen's do."""
    build("engine", cfg.engine, cfg=copy.deepcopy(cfg), world=world)


@ENGINE.register_function()
def train(cfg: Any, world: World) -> None:
    """Train `task`, or continue to."""
    with open_run(Config(cfg), world) as run:
        plan, parts, stage = run.plan, run.parts, run.plan.training
        run.memory.require_fit("Training")
        beginning = begin(parts.networks, plan.origin, stage, world.device)
        check_gradient_hooks(stage, parts)
        with run.logging():
            world.on_main(lambda: keep_base(plan.origin, stage))
            if not _ready_encoders(run):
                log.info("Stopped while fitting the autoencoder. The same command continues")
                return
            if caching := Caching(plan.cache, stage, parts, run.datasets, world) if plan.cache else None:
                caching.embed_ahead()
            cached = caching.datasets if caching else None
            held_out, training = run.datasets.get("val"), run.datasets["train"]
            is_scored = run.metrics and (held_out or measures_training_captions(stage))
            scoring = Scoring(run.metrics, held_out, stage, world, training) if is_scored else None
            trainer = build_trainer(
                stage, world, parts, run.datasets, run.rejects, beginning, cached, scoring
            )
            first_step = trainer.step
            trainer.run()
            if trainer.has_failed:
                return
            if caching:
                caching.finish()
            if trainer.step == first_step >= trainer.total_steps:
                log.info("Nothing to train: %s is finished, at step %d", stage.folder, trainer.step)
            elif trainer.step < trainer.total_steps:
                log.info("Stopped and saved at step %d. The same command continues", trainer.step)
            else:
                log.info("Finished at step %d. The run is in %s", trainer.step, stage.folder)


@ENGINE.register_function()
def cache(cfg: Any, world: World) -> None:
    """Fill `data.cache` with the training and validation rows."""
    if not cfg.data.cache:
        raise UserError("data.cache: is off; set it to auto or to a folder")
    with open_run(Config(cfg), world, saves=False) as run:
        if not run.plan.cache:
            raise UserError("data.cache: this task and data set have nothing to cache")
        with run.logging():
            if is_ready := _ready_encoders(run):
                caching = Caching(run.plan.cache, run.plan.training, run.parts, run.datasets, world)
                encoded, reused = caching.fill(run.rejects)
            if not is_ready or any(world.gather(stop_requested())):
                raise RunError("stopped before the cache was full. The same command continues")
            if any(world.gather(caching.store.is_full)):
                log.warning(
                    "Filling stopped at data.cache_limit_gb; the last samples encoded may not be kept"
                )
            if world.is_main:
                print(f"encoded {encoded}, reused {reused}", flush=True)
            if refused := sum(world.gather(caching.store.not_finite), Counter[str]()):
                ((name, count),) = refused.most_common(1)
                raise UserError(
                    f"{name}: {count} of its outputs are not finite, and were not cached. "
                    f"Check its weights, and whether it works in train.precision={cfg.train.precision}"
                )


def _ready_encoders(run: Run) -> bool:
    """Settle the encoders' weights and their place. False if a signal stopped the autoencoder's fit."""
    encoders, stage, cache = run.parts.encoders, run.plan.training, run.plan.cache
    if cache:
        encoders.store = open_store(cache, stage, run.world, {})
    if not run.ready_encoders():
        return False
    encoders.place(stage.train, run.world.device, cached=bool(cache))
    return True
