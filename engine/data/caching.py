"""Connects a task and its data sets to the cache, and fills it ahead of training."""

import inspect
import json
import logging
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from ...utils.config.specs import SELECTORS, is_built_in
from ...utils.errors import Unreadable, Unusable
from ...utils.interfaces.data import CachedDataset, CacheStore, Dataset
from ...utils.logs import progress_bar
from ...utils.registry import CACHE
from ..distributed.world import World
from ..precision import autocast
from ..setup.assembly import Parts
from ..setup.encoders import ENCODERS, Encoders
from ..setup.plan import Stage
from ..signals import stop_requested
from .loader import Rejection
from .rejects import Rejects
from .workers import Workers

log = logging.getLogger(__name__)

Step = Callable[[CachedDataset, int], Iterator[Any]]


class Caching:
    """`datasets` are the run's, read through the store in `folder`."""

    def __init__(
        self, folder: Path, stage: Stage, parts: Parts, datasets: Mapping[str, Dataset], world: World
    ) -> None:
        self._task, self._world = parts.task, world
        self._workers = Workers.of(stage.data, stage.recipe.imports, world.device)
        self._precision = stage.train.precision
        encoders = {name: _identity(name, stage, parts.encoders) for name in ENCODERS if stage.recipe[name]}
        limit = round(stage.data.cache_limit_gb * 1e9)
        self.store: CacheStore = CACHE.target({"type": "files"})(folder, limit, encoders, world)
        self.datasets: dict[str, CachedDataset] = {
            split: CachedDataset.adapt(self._task.cached(rows, self.store))
            for split, rows in datasets.items()
        }
        with autocast(self._precision, world.device):  # the estimate encodes one text
            description = world.on_main(self.datasets["train"].describe)
        log.info("Cache in %s: %s. It stops growing at %g GB", folder, description, limit / 1e9)

    def fill(self, rejects: Rejects) -> tuple[int, int]:
        """Encode what the cache lacks, the ranks sharing the rows. Returns the samples encoded and reused."""
        world, complete = self._world, Counter[str]()
        lacking = {split: array("q") for split in self.datasets}

        def items(step: Step, split: str, rows: Sequence[int]) -> Iterator[Any]:
            dataset, label = self.datasets[split], step.__name__.lstrip("_")
            with (
                closing(self._workers.map(partial(_outcomes, step, dataset), rows)) as results,
                progress_bar(f"{label} {split}", len(rows), "sample", show=world.is_main) as bar,
            ):
                for row, result in results:
                    if stop_requested() or (self.store.is_full and step is _fetch):
                        return
                    if not isinstance(result, bool | Unusable):
                        yield result
                        continue
                    bar.update()
                    if result is True:
                        complete[label] += 1
                    elif result is False:
                        lacking[split].append(row)
                    elif isinstance(result, Unreadable):
                        rejects.note([Rejection(str(dataset.name(row)), str(result))])

        # Every row is surveyed before any is encoded, so that samples which share a caption all count as new.
        shares = {split: range(world.rank, len(rows), world.size) for split, rows in self.datasets.items()}
        for step, by_split in ((_survey, shares), (_fetch, lacking)):
            for split, rows in by_split.items():
                if rows:
                    with autocast(self._precision, world.device):
                        self._task.encode(items(step, split, rows))
            rejects.publish()
        total = sum(world.gather(complete), Counter[str]())
        return total["fetch"], total["survey"]


def _identity(name: str, stage: Stage, encoders: Encoders) -> str:
    """All that decides an encoder's output: its arguments, weights and precision, and a plugin's code."""
    selector, module = SELECTORS[name], encoders.modules.get(name)
    spec, makers = selector.spec(stage.recipe[name]), [selector.registry.target(stage.recipe[name])]
    if module is not None:
        makers.append(type(module))
        if module.state_dict():
            spec.pop("pretrained", None)  # the weights are hashed, so where they lie does not matter
    sources = [Path(inspect.getfile(maker)) for maker in makers if not is_built_in(maker)]
    code = [source.read_text(errors="replace") for source in dict.fromkeys(sources) if source.is_file()]
    precision = [stage.train.precision, stage.train.tf32]
    return json.dumps([spec, encoders.digests.get(name), precision, code], sort_keys=True)


def _survey(dataset: CachedDataset, row: int) -> Iterator[Any]:
    yield from dataset.examine(row)
    yield dataset.is_complete(row)


def _fetch(dataset: CachedDataset, row: int) -> Iterator[Any]:
    yield from dataset.missing(row)
    yield True


def _outcomes(step: Step, dataset: CachedDataset, row: int) -> Iterator[tuple[int, Any]]:
    """The workers' part: a row's items, and then whether the row is complete, or why it is unusable."""
    try:
        yield from ((row, item) for item in step(dataset, row))
    except Unusable as error:
        yield row, error
