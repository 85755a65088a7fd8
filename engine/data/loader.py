"""Loads micro-batches, replacing the rows that cannot be used."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ...utils.devices import to_device
from ...utils.errors import NotDownloaded, RunError, Unfit, Unreadable, Unusable, UserError
from ...utils.interfaces.data import Bucket, Dataset, Pool
from ...utils.seeding import derive_seed, seed_globally
from .lookahead import Lookahead
from .order import Draw, SampleOrder, by_length, shuffled_rows

MAX_ATTEMPTS = 10_000  # rows tried in place of one sample
OWN_POOL_ATTEMPTS = 16  # after these, a replacement may come from another source or shape
PROBE_ROWS = 2_000  # rows tried at the start before a bucket counts as empty
EXPECTED_BATCHES = 8  # a loader process announces the rows of so many of its next micro-batches


class Rejection(NamedTuple):
    name: str
    reason: str
    fields: Mapping[str, Any] = {}  # as `Dataset.row_fields` gives them

    @classmethod
    def of(cls, dataset: Dataset, row: int, error: Unusable) -> "Rejection":
        return cls(str(dataset.name(row)), str(error), Dataset.adapt(dataset).row_fields(row))


class MicroBatch(NamedTuple):
    number: int  # g
    bucket: Bucket
    rows: list[int]
    batch: Any
    rejected: Sequence[Rejection] = ()  # the unreadable rows met on the way
    failures: int = 0  # how many of the rows that it was meant to hold were unreadable

    def on(self, device: torch.device) -> Any:
        """The batch, with its tensors on `device`."""
        if device.type == "cpu":
            return self.batch
        return tree_map_only(torch.Tensor, lambda t: to_device(t, device), self.batch)


class _Unfillable(RunError):
    """No row is left for a bucket."""


class MicroBatches:
    """Micro-batch g, for any g."""

    def __init__(self, dataset: Dataset, order: SampleOrder) -> None:
        self.dataset, self.order = dataset, order
        self._lookahead = Lookahead(EXPECTED_BATCHES)

    def __getitem__(self, g: int) -> MicroBatch:
        seed_globally(derive_seed(self.order.seed, "data", g))  # for data sets that ignore `rng`
        draws = self.order.draws(g)
        rejected: list[Rejection] = []
        while True:
            try:
                return self._load(g, draws, rejected)
            except _Unfillable:
                if (pool := self.order.next_shorter(g, draws[0].pool)) is None:
                    raise
                draws = [draw._replace(pool=pool) for draw in draws]

    def produce(self, g: int) -> list[MicroBatch]:
        """For a loader, which asks for one micro-batch after another."""
        coming = self._lookahead.reach(g)
        self.dataset.expect_rows(draw.row for number in coming for draw in self.order.draws(number))
        return [self[g]]

    def _load(self, g: int, draws: Sequence[Draw], rejected: list[Rejection]) -> MicroBatch:
        rows, samples, failed = zip(
            *(self._fill(g, i, draw, rejected) for i, draw in enumerate(draws)), strict=True
        )
        batch = self.dataset.collate(list(samples))
        return MicroBatch(g, draws[0].pool.bucket, list(rows), batch, rejected, sum(failed))

    def _fill(self, g: int, position: int, draw: Draw, rejected: list[Rejection]) -> tuple[int, Any, bool]:
        """The row that takes this place, its sample, and whether the row drawn first was a failure."""
        refusals = _Refusals(self.dataset)
        candidates = self._candidates(g, position, draw, refusals)
        failed = False
        for attempt, row in enumerate(itertools.islice(candidates, MAX_ATTEMPTS)):
            rng = np.random.default_rng(derive_seed(self.order.seed, "sample", g, position, attempt))
            try:
                return row, self.dataset.load(row, draw.pool.bucket, rng), failed
            except (Unreadable, Unfit) as error:
                refusals.add(row, error)
                if isinstance(error, Unreadable):
                    rejected.append(Rejection.of(self.dataset, row, error))
                    failed |= attempt == 0 and not isinstance(error, NotDownloaded)
        raise _Unfillable(f"no sample can be read any more for {draw.pool.bucket}: {refusals}")

    def _candidates(self, g: int, position: int, draw: Draw, refusals: "_Refusals") -> Iterator[int]:
        yield draw.row
        own, whole = self.order.replacements(g, position, draw.pool)
        # Rows that were never downloaded cost little to try, and must not cost their source its weight.
        own = itertools.islice(own, MAX_ATTEMPTS // 2)
        yield from itertools.takewhile(lambda _: refusals.downloaded <= OWN_POOL_ATTEMPTS, own)
        yield from whole


class _Refusals:
    """Why rows were refused: a count and an example of each kind."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.downloaded = 0
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, tuple[int, str]] = {}

    def add(self, row: int, error: Unusable) -> None:
        self._counts[error.kind] += 1
        self.downloaded += not isinstance(error, NotDownloaded)
        self._examples.setdefault(error.kind, (row, error.detail))

    def __str__(self) -> str:
        parts = []
        for kind, count in self._counts.most_common():
            row, detail = self._examples[kind]
            parts.append(f"{count} {kind}, such as {self._dataset.name(row)}" + (detail and f" ({detail})"))
        return "; ".join(parts)


def usable_samples(
    dataset: Dataset,
    rows: Iterable[int],
    bucket: Bucket,
    seed: Callable[[int], int],
    rejected: list[Rejection],
) -> Iterator[tuple[int, Any]]:
    """Each row that loads with its `seed(row)`, and its sample. The unreadable ones go into `rejected`."""
    if isinstance(rows, list):  # a batch, and not a search that may end at any row
        dataset.expect_rows(rows)
    for row in rows:
        try:
            yield row, dataset.load(row, bucket, np.random.default_rng(seed(row)))
        except Unreadable as error:
            rejected.append(Rejection.of(dataset, row, error))
        except Unfit:
            continue  # it is sound, and belongs to other buckets


def require_fillable(dataset: Dataset, order: SampleOrder) -> None:
    """Raise a `UserError` if a slot's bucket has no usable row."""
    for bucket, pools in order.pools.items():
        refusals = _Refusals(dataset)
        for row, frames in itertools.islice(_with_lengths(pools, order.seed), PROBE_ROWS):
            try:
                dataset.load(row, bucket._replace(frames=frames), np.random.default_rng(order.seed))
                break
            except (Unreadable, Unfit) as error:
                refusals.add(row, error)
        else:
            tried = f" among {PROBE_ROWS:,} rows tried" * (sum(len(p.rows) for p in pools) > PROBE_ROWS)
            raise UserError(
                f"data.path has nothing for the bucket of {bucket}{tried}: "
                f"{str(refusals) or 'it lists no videos'}. "
                "Change the data, or data.frame_lens and data.sample_fps, or add to data.shorter_frame_lens"
            )


def _with_lengths(pools: Sequence[Pool], seed: int) -> Iterator[tuple[int, int]]:
    """Every row of the pools, with the frame count at which it trains."""
    for frames, own in by_length(pools).items():
        yield from ((row, frames) for row in shuffled_rows(own, seed))
