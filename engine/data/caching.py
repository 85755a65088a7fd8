"""Connects a task and its data sets to the cache, and fills it ahead of training."""

import inspect
import json
import logging
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ...utils.config.specs import SELECTORS, is_built_in
from ...utils.errors import Unreadable, Unusable
from ...utils.interfaces.base import implements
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
from .lookahead import Lookahead
from .rejects import Rejects
from .workers import Workers

log = logging.getLogger(__name__)

EXPECTED_ROWS = 16  # that a worker has downloaded ahead, while the cache is filled

Step = Callable[[CachedDataset, int], Iterator[Any]]


class Caching:
    """`datasets` are the run's, read through the store in `folder`."""

    def __init__(
        self, folder: Path, stage: Stage, parts: Parts, datasets: Mapping[str, Dataset], world: World
    ) -> None:
        self._task, self._encoders, self._world = parts.task, parts.encoders, world
        self._offloads = stage.train.offload_encoders is True
        self._workers = Workers.of(stage.data, stage.recipe.imports, world.device)
        self._precision = stage.train.precision
        self._prompts = stage.recipe.preview.prompts if stage.recipe.preview.every else []
        encoders = {name: _identity(name, stage, parts.encoders) for name in ENCODERS if stage.recipe[name]}
        self.store = open_store(folder, stage, world, encoders)
        self.datasets: dict[str, CachedDataset] = {
            split: CachedDataset.adapt(self._task.cached(rows, self.store))
            for split, rows in datasets.items()
        }

    def embed_ahead(self) -> None:
        """Before training: say what the cache keeps, and give it the texts if encoders are offloaded."""
        self._describe()
        self._embed_all()

    def _describe(self) -> None:
        store, world = self.store, self._world
        with autocast(self._precision, world.device):  # the estimate encodes one text, and writes it
            description = world.on_main(self.datasets["train"].describe)
        log.info("Cache in %s: %s. It stops growing at %g GB", store.folder, description, store.limit / 1e9)

    def _embed_all(self) -> None:
        """If encoders are offloaded, cache every text that the run will meet, and let the embedder go."""
        if not (self._offloads and implements(self._task.cache_texts)):
            return
        world = self._world
        self._encoders.drop("embedder")
        self._cache_texts(self._captions(world.rank, world.size))
        world.gather(None)
        if world.local_size < world.size:  # each machine may have a cache of its own
            self._cache_texts(self._captions(world.rank % world.local_size, world.local_size))
            world.gather(None)

    def _cache_texts(self, captions: Iterable[str]) -> None:
        with autocast(self._precision, self._world.device):
            self._task.cache_texts(chain(self._prompts, captions))

    def _captions(self, first: int, step: int) -> Iterator[str]:
        """Those of a share of the rows, for as long as the cache takes them."""
        for split, dataset in self.datasets.items():
            rows = range(first, len(dataset), step)
            with progress_bar(f"embed {split}", len(rows), "sample", show=self._world.is_main) as bar:
                for row in rows:
                    if stop_requested() or self.store.is_full:
                        return
                    yield from dataset.texts(row)
                    bar.update()

    def finish(self) -> None:
        """Have the task write what is still on its way from the device."""
        if implements(self._task.encode):  # a task may only read the cache
            self._task.encode(iter(()))

    def fill(self, rejects: Rejects) -> tuple[int, int]:
        """Encode what the cache lacks, the ranks sharing the rows. Returns the samples encoded and reused."""
        world, complete = self._world, Counter[str]()
        self.store.must_keep = True
        self._describe()
        lacking = {split: array("q") for split in self.datasets}

        def items(step: Step, split: str, rows: Sequence[int]) -> Iterator[Any]:
            dataset, label = self.datasets[split], step.__name__.lstrip("_")
            ahead = Lookahead(EXPECTED_ROWS)
            with (
                closing(self._workers.map(partial(_outcomes, step, dataset, ahead), rows)) as results,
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
                        rejects.note([Rejection.of(dataset, row, result)])

        # Every row is surveyed before any is encoded, so that samples which share a caption all count as new.
        shares = {split: range(world.rank, len(rows), world.size) for split, rows in self.datasets.items()}
        for step, by_split in ((_survey, shares), (_fetch, lacking)):
            for split, rows in by_split.items():
                if rows:
                    with autocast(self._precision, world.device):
                        self._task.encode(items(step, split, rows))
            rejects.publish()
            if step is _survey:
                self._embed_all()  # or an offloaded embedder would come and go for each row
        self._cache_texts(())
        total = sum(world.gather(complete), Counter[str]())
        return total["fetch"], total["survey"]


def open_store(folder: Path, stage: Stage, world: World, encoders: Mapping[str, str]) -> CacheStore:
    """A collective."""
    limit = round(stage.data.cache_limit_gb * 1e9)
    store: CacheStore = CACHE.target({"type": "files"})(folder, limit, encoders, world, world.warn_once)
    return store


def _identity(name: str, stage: Stage, encoders: Encoders) -> str:
    """All that decides an encoder's output: arguments, weights, precision, tiles and a plugin's code."""
    selector, module = SELECTORS[name], encoders.modules.get(name)
    spec, makers = selector.spec(stage.recipe[name]), [selector.registry.target(stage.recipe[name])]
    if module is not None:
        makers.append(type(module))
        if module.state_dict():
            spec.pop("pretrained", None)  # the weights are hashed, so where they lie does not matter
    sources = [Path(inspect.getfile(maker)) for maker in makers if not is_built_in(maker)]
    code = [source.read_text(errors="replace") for source in dict.fromkeys(sources) if source.is_file()]
    precision = [stage.train.precision, stage.train.tf32]
    tiles = (
        [stage.train.tile_size] if name == "auto_encoder" and isinstance(stage.train.tile_size, int) else []
    )
    return json.dumps([spec, encoders.cached_as(name), precision, code, *tiles], sort_keys=True)


def _survey(dataset: CachedDataset, row: int) -> Iterator[Any]:
    yield from dataset.examine(row)
    yield dataset.is_complete(row)


def _fetch(dataset: CachedDataset, row: int) -> Iterator[Any]:
    yield from dataset.missing(row)
    yield True


def _outcomes(step: Step, dataset: CachedDataset, ahead: Lookahead, row: int) -> Iterator[tuple[int, Any]]:
    """The workers' part: a row's items, and then whether the row is complete, or why it is unusable."""
    if step is _survey:  # it hashes each new file, which leaves that among the downloads
        dataset.expect_rows(coming for coming in ahead.reach(row) if coming < len(dataset))
    try:
        yield from ((row, item) for item in step(dataset, row))
    except Unusable as error:
        yield row, error
