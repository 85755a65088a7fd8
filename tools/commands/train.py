"""`cineloom train` and `cineloom cache`."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ... import modules  # noqa: F401  (registers the built-in components)
from ...engine.distributed.world import World
from ...engine.job import cache as cache_job
from ...engine.job import run_engine
from ...engine.launch import launch
from ...engine.launch.rank import Job
from ...utils.config import Config, Overrides, load_config, load_run_config
from ...utils.config.bundled import changed_since_release
from ...utils.config.merge import plain
from ...utils.errors import Mismatch

log = logging.getLogger(__name__)


def train(cfg: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Path:
    """Run a recipe (a YAML file, a bundled name or a mapping), and return its run folder.

    `overrides` is a list such as `["train.steps=100"]`, or a mapping such as `{"train.steps": 100}`.
    """
    return _launch(run_engine, cfg, overrides)


def cache(cfg: str, overrides: Overrides = ()) -> None:
    """Fill a recipe's cache."""
    _launch(cache_job, cfg, overrides)


def _launch(job: Job, cfg: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides) -> Path:
    notices: list[str] = []  # they wait for rank 0, which has the log file and speaks for all
    config = load_run_config(cfg, overrides, notices.append)
    reload = partial(load_config, plain(cfg), plain(overrides), notices.append)
    launch(partial(_on_rank, job, notices, reload), config)
    return Path(config.run_dir)


# A spawned rank unpickles its job by name. That imports this module, and with it the components.
def _on_rank(
    job: Job, notices: list[str], reload: Callable[[object], Config], cfg: Config, world: World
) -> None:
    for notice in notices:
        log.warning("%s", notice)
    # Rank 0's machine may be the only one that has the run yet, and so knows which recipes it began with.
    recipes = world.on_main(lambda: plain(cfg.recipes))
    try:
        job(cfg if recipes == cfg.recipes else reload(recipes), world)
    except Mismatch as error:
        if not changed_since_release(recipes):
            raise
        raise Mismatch(f"{error}. Settings for version 0.1.0's recipe need recipes=first_release") from None
