"""Which samples micro-batch g holds: a function of the seed and g, and of nothing else."""

import bisect
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from ...utils.config.schema import Data
from ...utils.interfaces.data import Bucket, Dataset, Pool, pools_of, slot_buckets
from ...utils.seeding import derive_seed
from .shuffle import Dealer, Permutation

_permutation = lru_cache(maxsize=256)(Permutation)


class Slots:
    """The table of slots. Micro-batch g belongs to slot `g % len(slots)`."""

    def __init__(self, data: Data) -> None:
        self.buckets = slot_buckets(data)
        sizes = data.batch_sizes  # before they are measured, the checks at the start need only the buckets
        self.batch_sizes = [sizes[str(b.frames)] if isinstance(sizes, dict) else 1 for b in self.buckets]

    def __len__(self) -> int:
        return len(self.buckets)

    def samples_before(self, g: int) -> int:
        rounds, slot = divmod(g, len(self))
        return rounds * sum(self.batch_sizes) + sum(self.batch_sizes[:slot])

    def turn(self, g: int) -> int:
        """How many earlier micro-batches had the bucket of g."""
        rounds, slot = divmod(g, len(self))
        bucket = self.buckets[slot]
        return rounds * self.buckets.count(bucket) + self.buckets[:slot].count(bucket)

    def updates_for(self, samples: float, per_update: int, g: int = 0) -> int:
        """The fewest updates of `per_update` micro-batches, from g on, that bring the run to `samples`."""
        updates = range(math.ceil(samples) + 1)
        return bisect.bisect_left(updates, samples, key=lambda n: self.samples_before(g + n * per_update))


class Draw(NamedTuple):
    pool: Pool
    row: int


class _Stream:
    """The samples of one bucket at one size: its pools, each reshuffled on every pass."""

    def __init__(self, pools: Sequence[Pool], seed: int) -> None:
        self.pools, self.bucket = pools, pools[0].bucket
        self._dealer, self._seed = Dealer([pool.weight for pool in pools]), seed

    def __getitem__(self, position: int) -> Draw:
        number, position = self._dealer[position]
        pool = self.pools[number]
        passes, position = divmod(position, len(pool.rows))
        order = _permutation(len(pool.rows), derive_seed(self._seed, "order", *self.bucket, number, passes))
        return Draw(pool, int(pool.rows[order[position]]))


class SampleOrder:
    """Slots with the same bucket share one stream. Its sizes and lengths take turns by weight."""

    def __init__(self, dataset: Dataset, slots: Slots, seed: int) -> None:
        self.slots, self.seed = slots, seed
        self.pools = {bucket: pools_of(dataset, bucket) for bucket in slots.buckets}
        self._streams: dict[Bucket, tuple[Dealer, list[_Stream]]] = {}
        for bucket, pools in self.pools.items():
            sizes = dict.fromkeys(pool.bucket for pool in pools)
            streams = [_Stream([pool for pool in pools if pool.bucket == size], seed) for size in sizes]
            self._streams[bucket] = Dealer([sum(pool.weight for pool in s.pools) for s in streams]), streams

    def draws(self, g: int) -> list[Draw]:
        """The rows that micro-batch g is meant to hold. Their pools all have one bucket."""
        slot = g % len(self.slots)
        dealer, streams = self._streams[self.slots.buckets[slot]]
        number, turn = dealer[self.slots.turn(g)]
        size = self.slots.batch_sizes[slot]
        return [streams[number][turn * size + position] for position in range(size)]

    def next_shorter(self, g: int, pool: Pool) -> Pool | None:
        """The pool that micro-batch g falls back on, when no row is usable at the length of this one."""
        pools = self.pools[self.slots.buckets[g % len(self.slots)]]
        shorter = (other for other in pools if other.bucket.frames < pool.bucket.frames)
        return max(shorter, key=lambda other: other.bucket.frames, default=None)

    def replacements(self, g: int, position: int, pool: Pool) -> tuple[Iterator[int], Iterator[int]]:
        """The rows to try in place of one that cannot be used: those of its pool, and of its whole bucket."""
        seed = derive_seed(self.seed, "replacement", g, position)
        pools = self.pools[self.slots.buckets[g % len(self.slots)]]
        return shuffled_rows([pool], seed), shuffled_rows(pools, seed + 1)


def by_length(pools: Sequence[Pool]) -> dict[int, list[Pool]]:
    """The pools of each frame count, the longest first."""
    lengths = sorted({pool.bucket.frames for pool in pools}, reverse=True)
    return {frames: [pool for pool in pools if pool.bucket.frames == frames] for frames in lengths}


def shuffled_rows(pools: Sequence[Pool], seed: int) -> Iterator[int]:
    """Every row of the pools once, the pools taking turns."""
    orders = (map(pool.rows.__getitem__, Permutation(len(pool.rows), seed)) for pool in pools)
    return (int(row) for rows in zip_longest(*orders) for row in rows if row is not None)
