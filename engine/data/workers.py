"""Runs data loading in worker processes."""

import os
import pickle
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ...utils.config.schema import Data
from ...utils.errors import RunError, UserError
from ...utils.plugins import load_plugins
from ...utils.progress import note_progress
from ..signals import exit_with_parent, ignore_stop_signals

T = TypeVar("T")


class Workers(NamedTuple):
    processes: int
    prefetch: int
    imports: list[str]  # the plugins, for a spawned process
    pin_memory: bool

    @classmethod
    def of(cls, data: Data, imports: Sequence[str], device: torch.device) -> "Workers":
        # On Apple's GPUs, workers and pinned memory only add copies: the device shares the host's memory.
        processes = 0 if device.type == "mps" else data.num_workers
        return cls(processes, data.prefetch_factor, list(imports), device.type == "cuda")

    def map(self, produce: Callable[[int], Iterable[T]], keys: Sequence[int], ahead: int = 1) -> Generator[T]:
        """All that `produce` gives for each key, with at least `ahead` items prefetched.

        The workers take turns, so the order is that of `keys` if each gives one item.
        """
        if self.processes == 0:
            for key in keys:
                yield from produce(key)
                note_progress()
            return
        loader = DataLoader(
            _Work(produce, keys, self.imports),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.processes,
            prefetch_factor=max(self.prefetch, -(-ahead // self.processes)),
            pin_memory=self.pin_memory,
            worker_init_fn=partial(_start_worker, os.getpid()),
            multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
        )
        items = iter(loader)
        try:
            for item in items:
                if isinstance(item, Exception):
                    raise item
                note_progress()
                yield item
        finally:
            _stop_workers(items)


def _stop_workers(loader: Any) -> None:
    """torch ends a stuck worker with SIGTERM, which these ignore. Python would then wait for it at exit."""
    try:
        loader._shutdown_workers()
    finally:
        for worker in loader._workers:
            worker.kill()


class _Work(IterableDataset[Any]):
    def __init__(
        self, produce: Callable[[int], Iterable[Any]], keys: Sequence[int], imports: list[str]
    ) -> None:
        self._produce, self._keys, self._imports = produce, keys, imports

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker is not None
        try:
            for key in self._keys[worker.id :: worker.num_workers]:
                yield from self._produce(key)
        except (UserError, RunError) as error:
            yield error  # DataLoader would bury the message in a traceback

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (pickle.dumps(self._produce), self._keys, self._imports)


def _revive(produce: bytes, keys: Sequence[int], imports: list[str]) -> _Work:
    """A spawned worker has to load the plugins before it can unpickle their data set."""
    load_plugins(imports)
    return _Work(pickle.loads(produce), keys, imports)


def _start_worker(parent: int, worker: int) -> None:
    ignore_stop_signals()  # schedulers signal every process, and the last update still needs its data
    exit_with_parent(parent)


def _unchanged(item: Any) -> Any:
    return item
