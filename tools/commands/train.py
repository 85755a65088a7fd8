"""`cineloom train` and `cineloom cache`."""

import logging
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ... import modules  # noqa: F401  (registers the built-in components)
from ...engine.distributed.world import World
from ...engine.job import cache as cache_job
from ...engine.job import run_engine
from ...engine.launch import launch
from ...engine.launch.rank import Job
from ...utils.config import Config, Overrides, load_config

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
    config = load_config(cfg, overrides, notices.append)
    launch(partial(_with_notices, job, notices), config)
    return Path(config.run_dir)


# A spawned rank unpickles its job by name. That imports this module, and with it the components.
def _with_notices(job: Job, notices: list[str], cfg: Config, world: World) -> None:
    for notice in notices:
        log.warning("%s", notice)
    job(cfg, world)
