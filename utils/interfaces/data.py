"""What the engine expects of a data set."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class Bucket(NamedTuple):
    """The shape that all samples of a micro-batch share."""

    frames: int
    fps: float
    width: int
    height: int

    def __str__(self) -> str:
        frames = "1 frame" if self.frames == 1 else f"{self.frames} frames"
        return f"{frames} at {self.fps:g} fps, {self.width}x{self.height}"


class Pool(NamedTuple):
    """Rows that are shuffled together."""

    bucket: Bucket  # the slot's bucket, or the same at another size
    rows: Sequence[int] | np.ndarray
    weight: float  # its share of the slot's samples, relative to the other pools


class Dataset(Protocol):
    """A `DATASETS` entry. It is copied into the loader's workers.

    It may also have:

    - `collate(samples)`, in place of torch's `default_collate`;
    - `name(row)`, for messages;
    - `fingerprint()`, a text that changes when the rows do;
    - `pools(bucket) -> list[Pool]`, where a bucket does not draw evenly from all rows;
    - `held_out(split)`, the data set for "val" or "test", or None;
    - `vocabulary()`, plain data that a model of that argument is built with, and stored with;
    - `describe()`, a text for the log;
    - `close()`.
    """

    def __len__(self) -> int: ...

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> Any:
        """One sample. Raise `Unreadable` or `Unfit` to have the row replaced."""


class CachedDataset(Dataset, Protocol):
    """What a task's `cached(dataset, store)` returns: the same rows, read through the cache."""

    def describe(self) -> str:
        """What is kept, and an estimate of its size."""

    def examine(self, row: int) -> Iterator[Any]:
        """Items that need no encoder, such as a file's hash, for the task's `encode(items)`."""

    def is_complete(self, row: int) -> bool:
        """Whether all of the row is cached. Raises `Unusable` if no bucket can take it."""

    def missing(self, row: int) -> Iterator[Any]:
        """Items with what else the cache lacks for this row."""


def row_name(dataset: Dataset, row: int) -> str:
    return str(dataset.name(row)) if hasattr(dataset, "name") else f"row {row}"


def pools_of(dataset: Dataset, bucket: Bucket) -> list[Pool]:
    """The pools from which a slot with this bucket draws, without the empty ones."""
    pools = dataset.pools(bucket) if hasattr(dataset, "pools") else [Pool(bucket, range(len(dataset)), 1.0)]
    return [pool for pool in pools if len(pool.rows)]


def slot_buckets(data: Any) -> list[Bucket]:
    """Each slot's bucket, from the config's `data` section."""
    slots = zip(data.frame_lens, data.sample_fps, strict=True)
    return [Bucket(frames, float(fps), *data.resolution) for frames, fps in slots]


def all_buckets(data: Any) -> list[Bucket]:
    """Every distinct bucket, at every size. Those at `data.resolution` come first."""
    sizes = [data.resolution, *data.aspect_buckets]
    buckets = (slot._replace(width=w, height=h) for w, h in sizes for slot in slot_buckets(data))
    return list(dict.fromkeys(buckets))
