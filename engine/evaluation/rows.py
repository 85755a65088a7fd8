"""Which rows `eval.metrics` look at, and in which batches. No rank count has a say in it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ...utils.interfaces.data import Bucket, Dataset, Pool, pools_of, slot_buckets
from ...utils.seeding import derive_seed, seed_globally
from ..data.loader import usable_samples
from ..data.order import by_length, shuffled_rows
from ..setup.plan import Stage

PIXELS_PER_BATCH = 2**18  # small clips are made many at a time, and large ones alone
AUTO_PIXELS, AUTO_FEWEST, AUTO_MOST = 2**23, 2, 32  # what `eval.metric_samples=auto` comes to


class Batch(NamedTuple):
    bucket: Bucket
    draws: list[tuple[int, int]]  # each clip's row, and how often that has come before with other seeds


class ScoredRows:
    """The rows of a data set's longest slot, at one length."""

    def __init__(self, dataset: Dataset, stage: Stage, device: torch.device) -> None:
        self.dataset, self._seed, self._device = dataset, stage.seed, device
        self.slot = longest_slot(stage)
        self._enough = min(max(AUTO_PIXELS // _pixels(self.slot), AUTO_FEWEST), AUTO_MOST)
        wanted = self._enough if stage.eval.metric_samples == "auto" else stage.eval.metric_samples
        self._most = None if wanted == "all" else wanted

    def plan(self, min_frames: int, may_repeat: bool) -> list[Batch]:
        """For the longest length that has a usable row. Too few rows may repeat, up to `auto`'s count."""
        lengths = by_length(pools_of(self.dataset, self.slot))
        choices = (self._chosen(pools) for frames, pools in lengths.items() if frames >= min_frames)
        if not (chosen := next(filter(None, choices), None)):
            return []
        repeats = min(self._enough, self._most or self._enough) // len(chosen) if may_repeat else 1
        by_bucket: dict[Bucket, list[tuple[int, int]]] = {}
        for repeat, (bucket, row) in itertools.product(range(max(repeats, 1)), chosen):
            by_bucket.setdefault(bucket, []).append((row, repeat))
        plan = []
        for bucket, draws in by_bucket.items():
            size = max(1, PIXELS_PER_BATCH // _pixels(bucket))
            plan += [Batch(bucket, draws[start : start + size]) for start in range(0, len(draws), size)]
        return plan

    def load(self, rows: Iterable[int], bucket: Bucket) -> Iterator[tuple[int, Any]]:
        """Rows that cannot be used are passed over here. The losses name the unreadable ones."""

        def seed(row: int) -> int:
            seed_globally(own := derive_seed(self._seed, "scoring", row), self._device)
            return own

        return usable_samples(self.dataset, rows, bucket, seed, [])

    def _chosen(self, pools: list[Pool]) -> list[tuple[Bucket, int]]:
        rounds = itertools.zip_longest(*map(self._usable, pools))
        return list(itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), self._most))

    def _usable(self, pool: Pool) -> Iterator[tuple[Bucket, int]]:
        rows = shuffled_rows([pool], self._seed)
        return ((pool.bucket, row) for row, _ in self.load(rows, pool.bucket))


def longest_slot(stage: Stage) -> Bucket:
    return max(slot_buckets(stage.data), key=lambda bucket: bucket.frames)


def _pixels(bucket: Bucket) -> int:
    return bucket.frames * bucket.width * bucket.height
