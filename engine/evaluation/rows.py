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
    rows: list[int]
    repeat: int  # how often these rows have come before, with other seeds


class ScoredRows:
    """The rows of a data set's longest slot, at one length."""

    def __init__(self, dataset: Dataset, stage: Stage, device: torch.device) -> None:
        self.dataset, self._seed, self._device = dataset, stage.seed, device
        self.slot = longest_slot(stage)
        wanted = stage.eval.metric_samples
        if wanted == "auto":
            wanted = min(max(AUTO_PIXELS // _pixels(self.slot), AUTO_FEWEST), AUTO_MOST)
        self._most: int | None = None if wanted == "all" else wanted

    def plan(self, min_frames: int, fill_to: int) -> list[Batch]:
        """For the longest length that has a usable row. A few rows are repeated, up to `fill_to` clips."""
        lengths = by_length(pools_of(self.dataset, self.slot))
        plans = (self._plan_for(pools) for frames, pools in lengths.items() if frames >= min_frames)
        if not (once := next(filter(None, plans), None)):
            return []
        repeats = min(fill_to, self._most or fill_to) // sum(len(batch.rows) for batch in once)
        return [batch._replace(repeat=repeat) for repeat in range(max(repeats, 1)) for batch in once]

    def load(self, rows: Iterable[int], bucket: Bucket) -> Iterator[tuple[int, Any]]:
        """Rows that cannot be used are passed over here. The losses name the unreadable ones."""

        def seed(row: int) -> int:
            seed_globally(own := derive_seed(self._seed, "scoring", row), self._device)
            return own

        return usable_samples(self.dataset, rows, bucket, seed, [])

    def _plan_for(self, pools: list[Pool]) -> list[Batch]:
        rounds = itertools.zip_longest(*map(self._usable, pools))
        by_bucket: dict[Bucket, list[int]] = {}
        for bucket, row in itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), self._most):
            by_bucket.setdefault(bucket, []).append(row)
        plan = []
        for bucket, rows in by_bucket.items():
            size = max(1, PIXELS_PER_BATCH // _pixels(bucket))
            plan += [Batch(bucket, rows[start : start + size], 0) for start in range(0, len(rows), size)]
        return plan

    def _usable(self, pool: Pool) -> Iterator[tuple[Bucket, int]]:
        rows = shuffled_rows([pool], self._seed)
        return ((pool.bucket, row) for row, _ in self.load(rows, pool.bucket))


def longest_slot(stage: Stage) -> Bucket:
    return max(slot_buckets(stage.data), key=lambda bucket: bucket.frames)


def _pixels(bucket: Bucket) -> int:
    return bucket.frames * bucket.width * bucket.height
