"""Connects a task and its data sets to the cache, and fills it ahead of training."""

import inspect
import json
import logging
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...utils.config import Config
from ...utils.config.specs import SELECTORS, is_built_in
from ...utils.errors import Unreadable, Unusable, UserError
from ...utils.interfaces.data import CachedDataset, CacheStore, Dataset, row_name
from ...utils.logs import progress_bar
from ...utils.registry import CACHE
from ..distributed.world import World
from ..precision import autocast
from ..setup.assembly import ENCODERS, Parts
from ..signals import stop_requested
from .loader import Rejection
from .rejects import Rejects
from .workers import in_workers

log = logging.getLogger(__name__)


def settle_cache(cfg: Config, task: Any, dataset: Dataset) -> None:
    """`auto` caches where that is possible. A folder that cannot be used is a mistake."""
    if cfg.data.cache and not task.can_cache(dataset):
        reason = f"the task '{cfg.task.type}' cannot cache {cfg.data.dataset.type}"
        if cfg.data.cache != "auto":
            raise UserError(f"data.cache: {reason}; set data.cache=false")
        log.info("Nothing is cached, since %s", reason)
        cfg.data.cache = False


def open_cache(cfg: Config, parts: Parts, world: World) -> CacheStore:
    folder = Path(cfg.run_dir, "cache") if cfg.data.cache == "auto" else Path(cfg.data.cache)
    encoders = {name: _identity(name, cfg, parts) for name in ENCODERS if cfg[name] is not None}
    limit = round(cfg.data.cache_limit_gb * 1e9)
    store: CacheStore = CACHE.target({"type": "files"})(folder, limit, encoders, world)
    return store


def _identity(name: str, cfg: Config, parts: Parts) -> str:
    """All that decides an encoder's output: its arguments, weights and precision, and a plugin's code."""
    selector, module = SELECTORS[name], parts.frozen.modules.get(name)
    spec, makers = selector.spec(cfg[name]), [selector.registry.target(cfg[name])]
    if module is not None:
        makers.append(type(module))
        if module.state_dict():
            spec.pop("pretrained", None)  # the weights are hashed, so where they lie does not matter
    sources = [Path(inspect.getfile(maker)) for maker in makers if not is_built_in(maker)]
    code = [source.read_text(errors="replace") for source in dict.fromkeys(sources) if source.is_file()]
    precision = [cfg.train.precision, cfg.train.tf32]
    return json.dumps([spec, parts.frozen.digests.get(name), precision, code], sort_keys=True)


def through_cache(
    task: Any, datasets: Mapping[str, Dataset], store: CacheStore, cfg: Config, world: World
) -> dict[str, Any]:
    """The data sets, read through the cache."""
    cached = {split: CachedDataset.adapt(task.cached(dataset, store)) for split, dataset in datasets.items()}
    with autocast(cfg.train.precision, world.device):  # the estimate encodes one text
        description = world.on_main(cached["train"].describe)
    log.info("Cache in %s: %s. It stops growing at %g GB", store.folder, description, store.limit / 1e9)
    return cached


@dataclass
class _Filler:
    """The workers' part: find the incomplete rows, then read what they lack.

    Each step gives a row's items, and then whether the row is complete, or why it is unusable.
    """

    dataset: CachedDataset

    def survey(self, row: int) -> Iterator[tuple[int, Any]]:
        try:
            yield from ((row, item) for item in self.dataset.examine(row))
            yield row, self.dataset.is_complete(row)
        except Unusable as error:
            yield row, error

    def fetch(self, row: int) -> Iterator[tuple[int, Any]]:
        try:
            yield from ((row, item) for item in self.dataset.missing(row))
            yield row, True
        except Unusable as error:
            yield row, error


def fill_cache(
    task: Any, datasets: Mapping[str, CachedDataset], store: CacheStore, cfg: Config, world: World
) -> tuple[int, int]:
    """Encode what the cache lacks, the ranks sharing the rows. Returns the samples encoded and reused."""
    rejects = Rejects(Path(cfg.run_dir), cfg.data.max_failure_rate, world)
    complete: Counter[str] = Counter()
    lacking = {split: array("q") for split in datasets}

    def items(step: str, split: str, rows: Sequence[int]) -> Iterator[Any]:
        results = in_workers(getattr(_Filler(datasets[split]), step), rows, cfg, world)
        with (
            closing(results),
            progress_bar(f"{step} {split}", len(rows), "sample", show=world.is_main) as bar,
        ):
            for row, result in results:
                if stop_requested() or (store.is_full and step == "fetch"):
                    return
                if not isinstance(result, bool | Unusable):
                    yield result
                    continue
                bar.update()
                if result is True:
                    complete[step] += 1
                elif result is False:
                    lacking[split].append(row)
                elif isinstance(result, Unreadable):
                    rejects.note([Rejection(row_name(datasets[split], row), str(result))])

    def run(step: str, shares: Mapping[str, Sequence[int]]) -> None:
        for split, rows in shares.items():
            if rows:
                with autocast(cfg.train.precision, world.device):
                    task.encode(items(step, split, rows))
        rejects.publish()

    # Every row is surveyed before any is encoded, so that samples which share a caption all count as new.
    run("survey", {split: range(world.rank, len(rows), world.size) for split, rows in datasets.items()})
    run("fetch", lacking)
    total = sum(world.gather(complete), Counter[str]())
    return total["fetch"], total["survey"]
