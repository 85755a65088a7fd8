"""Connects a task and its data sets to the cache, and fills it ahead of training."""

import inspect
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...utils.cache import CacheStore
from ...utils.config import Config
from ...utils.config.specs import SELECTORS, is_built_in
from ...utils.errors import Unreadable, Unusable, UserError
from ...utils.interfaces.data import CachedDataset, Dataset, row_name
from ...utils.logs import progress_bar
from ..assembly import Parts
from ..precision import autocast
from ..signals import stop_requested
from ..world import World
from .loader import Rejection
from .rejects import Rejects
from .workers import in_workers

log = logging.getLogger(__name__)


def open_cache(cfg: Config, parts: Parts, world: World) -> CacheStore:
    if not hasattr(parts.task, "cached"):
        raise UserError(f"data.cache: the task '{cfg.task.type}' has nothing to cache; set data.cache=false")
    folder = Path(cfg.run_dir, "cache") if cfg.data.cache == "auto" else Path(cfg.data.cache)
    encoders = {name: _identity(name, cfg, parts) for name in parts.frozen.modules}
    return CacheStore(folder, round(cfg.data.cache_limit_gb * 1e9), encoders, world)


def _identity(name: str, cfg: Config, parts: Parts) -> str:
    """All that decides an encoder's output: its arguments, weights and precision, and a plugin's code."""
    spec = SELECTORS[name].spec(cfg[name])
    spec.pop("pretrained", None)  # where the weights lie does not matter
    kind = type(parts.frozen.modules[name])
    source = Path(inspect.getfile(kind))
    code = source.read_text(errors="replace") if source.is_file() and not is_built_in(kind) else ""
    return json.dumps([spec, parts.frozen.digests[name], cfg.train.precision, code], sort_keys=True)


def through_cache(
    task: Any, datasets: Mapping[str, Dataset], store: CacheStore, cfg: Config, world: World
) -> dict[str, Any]:
    """The data sets, read through the cache."""
    cached = {split: task.cached(dataset, store) for split, dataset in datasets.items()}
    with autocast(cfg.train.precision, world.device):  # the estimate encodes one text
        description = world.on_main(cached["train"].describe)
    log.info("Cache in %s: %s. It stops growing at %g GB", store.folder, description, store.limit / 1e9)
    return cached


@dataclass
class _Filler:
    """The workers' part: find the incomplete rows, then read what they lack."""

    dataset: CachedDataset

    def survey(self, row: int) -> Iterator[tuple[int, bool | Unusable]]:
        try:
            yield row, self.dataset.is_complete(row)
        except Unusable as error:
            yield row, error

    def fetch(self, row: int) -> Iterator[tuple[int, Any]]:
        try:
            yield from ((row, batch) for batch in self.dataset.missing(row))
            yield row, None
        except Unusable as error:
            yield row, error


def fill_cache(
    task: Any, datasets: Mapping[str, CachedDataset], cfg: Config, world: World
) -> tuple[int, int]:
    """Encode what the cache lacks, the ranks sharing the rows. Returns the samples encoded and reused."""
    rejects = Rejects(Path(cfg.run_dir), cfg.data.max_failure_rate, world)

    def run(split: str, step: str, rows: Any) -> Iterator[tuple[int, Any]]:
        dataset = datasets[split]
        with progress_bar(
            f"{step} {split}", len(rows), "sample", show=world.is_main and len(rows) > 0
        ) as bar:
            for row, result in in_workers(getattr(_Filler(dataset), step), rows, cfg, world):
                bar.update(result is None or isinstance(result, bool | Unusable))
                if stop_requested():
                    return
                if isinstance(result, Unreadable):
                    rejects.note([Rejection(row_name(dataset, row), str(result))])
                elif not isinstance(result, Unusable):
                    yield row, result

    # Every row is surveyed before any is encoded, so that samples which share a caption all count as new.
    encoded, reused = 0, 0
    todo: dict[str, list[int]] = {split: [] for split in datasets}
    for split, dataset in datasets.items():
        for row, complete in run(split, "survey", range(world.rank, len(dataset), world.size)):
            reused += complete
            todo[split] += [] if complete else [row]
    world.gather(None)
    for split, rows in todo.items():
        for _, batch in run(split, "fetch", rows):
            encoded += batch is None
            if batch is not None:
                with autocast(cfg.train.precision, world.device):
                    task.encode(batch)
    rejects.publish()
    counts = world.gather((encoded, reused))
    return sum(count[0] for count in counts), sum(count[1] for count in counts)
