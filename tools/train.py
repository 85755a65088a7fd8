"""`cineloom train` and `cineloom cache`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import modules  # noqa: F401  (registers the built-in components)
from ..engine.job import cache as cache_job
from ..engine.job import run_engine
from ..engine.launch import launch
from ..engine.world import World
from ..utils.config import Config, Overrides, load_config


def train(cfg: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Path:
    """Run a recipe (a YAML file, a bundled name or a mapping), and return its run folder.

    `overrides` is a list such as `["train.steps=100"]`, or a mapping such as `{"train.steps": 100}`.
    """
    config = load_config(cfg, overrides)
    launch(_job, config)
    return Path(config.run_dir)


def cache(cfg: str, overrides: Overrides = ()) -> None:
    """Fill a recipe's cache."""
    launch(_cache_job, load_config(cfg, overrides))


# A spawned rank unpickles its job by name. That imports this module, and with it the components.
def _job(cfg: Config, world: World) -> None:
    run_engine(cfg, world)


def _cache_job(cfg: Config, world: World) -> None:
    cache_job(cfg, world)
