"""The base class of data sets, and the buckets that their samples fill."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, NotRequired, Protocol, TypedDict

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from .base import Component, lacking
from .components import TextEmbedding


class Bucket(NamedTuple):
    """The shape that all samples of a micro-batch share."""

    frames: int
    fps: float
    width: int
    height: int

    def __str__(self) -> str:
        frames = "1 frame" if self.frames == 1 else f"{self.frames} frames"
        return f"{frames} at {self.fps:g} fps, {self.width}x{self.height}"


class Shortened(Bucket):
    """A bucket that only `data.shorter_frame_lens` asks for, so that a refusal can name that key."""


class Pool(NamedTuple):
    """Rows that are shuffled together."""

    bucket: Bucket  # the slot's bucket, or the same at another size or a shorter length
    rows: Sequence[int] | np.ndarray
    weight: float  # its share of the slot's samples, relative to the other pools


class ClipBatch(TypedDict):
    """A batch of clips or pictures of one bucket. With `data.cache`, tensors have only some samples."""

    caption: list[str]
    fps: Tensor  # float [batch]
    #: uint8 `[samples, frames, height, width, 3]`: all samples, but for those whose latents the cache has.
    video: NotRequired[Tensor]
    #: uint8 `[batch, frames, height, width]`, 255 where the loss counts in full, if any sample has a mask. It
    #: has all samples, also with the cache, and one frame if all masks are still.
    loss_mask: NotRequired[Tensor]
    #: From a listing of pairs: the clips to which these are preferred, with the same captions and masks.
    rejected: NotRequired["ClipBatch"]
    # These come only with the cache.
    cached: NotRequired[list[Any]]  # for each sample, what the cache has of it
    encoded: NotRequired[Tensor]  # the posteriors that it has, [samples, channels, frames, height, width]
    text: NotRequired[TextEmbedding]  # the embeddings that it has
    opening: NotRequired[list[Any]]  # for each sample, its first frame encoded, or else that picture
    frames: NotRequired[Tensor]  # as `video`, for all samples, if a condition is computed from pixels


class Dataset(Component):
    """A `DATASETS` entry. It needs `__len__` and `load`, and is copied into the loader's workers."""

    #: Which it applies of the keys "shorter_frame_lens" and "caption_prefix" of `data`. Otherwise the first
    #: is refused, and the second is put before each sample's `caption`.
    applied_keys: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def adapt(cls, plugin: Any) -> Any:
        return _Indexed(plugin) if is_indexed(plugin) else super().adapt(plugin)

    def __len__(self) -> int:
        raise lacking(self, "__len__()")

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> Any:
        """One sample. Raise `Unreadable` or `Unfit` to have the row replaced."""
        raise lacking(self, "load(row, bucket, rng)")

    def expect_rows(self, rows: Iterable[int]) -> None:
        """A hint that this process will soon load these rows, in this order. It must not wait for them."""

    def collate(self, samples: list[Any]) -> Any:
        """A batch of these samples."""
        return default_collate(samples)

    def name(self, row: int) -> str:
        """What messages call the row."""
        return f"row {row}"

    def row_fields(self, row: int) -> Mapping[str, Any]:
        """What rejected.jsonl says of a row that is only part of a file. Its `path` is otherwise `name`."""
        return {}

    def captions_of(self, row: int) -> Sequence[str]:
        """The row's captions, if they are known without loading it, so that overlong ones are counted."""
        return ()

    def fingerprint(self) -> str:
        """A text that changes when the rows do."""
        return f"{len(self)} rows"

    def reading_changes(self) -> Sequence[str]:
        """How its rows differ from those that the first release made of the same data."""
        return ()

    def repeated_draws(self) -> int:
        """How many more samples an epoch has than rows, since its pools repeat some."""
        return 0

    def pools(self, bucket: Bucket) -> list[Pool]:
        """The rows from which a slot with this bucket draws."""
        return [Pool(bucket, range(len(self)), 1.0)]

    def held_out(self, split: Literal["val", "test"]) -> "Dataset | None":
        """The rows of that split, if it has any."""
        return None

    def vocabulary(self) -> Any:
        """Plain data that a model with an argument of this name is built with, and stored with."""
        return None

    def describe(self) -> str:
        """A text for the log."""
        return ""

    def stray_files(self) -> Mapping[str, str]:
        """Files that it was given and no row uses, with the reasons. They are reported as bad rows are."""
        return {}

    def close(self) -> None:
        """Called at the end of the job."""


def is_indexed(dataset: object) -> bool:
    """Whether a data set, or its class, is a plain torch one."""
    return hasattr(dataset, "__getitem__") and not hasattr(dataset, "load")


@dataclass
class _Indexed(Dataset):
    """A plain torch data set. Its random draws repeat, since the loader seeds the global generators."""

    items: Any

    def __len__(self) -> int:
        return len(self.items)

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> Any:
        return self.items[row]


class CacheStore(Protocol):
    """What the engine sees of the store that it hands to a task's `cached`."""

    folder: Path
    limit: int  # in bytes
    is_full: bool  # this rank has had to refuse an entry
    must_keep: bool  # a failure to write is an error, and not the end of caching
    not_finite: Counter[str]  # how many of each encoder's outputs this rank has refused for that

    def read(self, key: str) -> list[bytes] | None: ...

    def write(self, key: str, payloads: Sequence[bytes]) -> None: ...


class CachedDataset(Dataset):
    """What a task's `cached(dataset, store)` returns: the same rows, read through the cache.

    Its `describe` says what is kept, with an estimate of its size.
    """

    def examine(self, row: int) -> Iterator[Any]:
        """Items that need no encoder, such as a file's hash, for the task's `encode(items)`."""
        return iter(())

    def texts(self, row: int) -> Sequence[str]:
        """The row's captions, for the task's `cache_texts(texts)`."""
        return ()

    def is_complete(self, row: int) -> bool:
        """Whether all of the row is cached. Raises `Unusable` if no bucket can take it."""
        raise lacking(self, "is_complete(row)")

    def missing(self, row: int) -> Iterator[Any]:
        """Items with what else the cache lacks for this row."""
        raise lacking(self, "missing(row)")


def row_name(dataset: Dataset, row: int) -> str:
    return str(Dataset.adapt(dataset).name(row))


def pools_of(dataset: Dataset, bucket: Bucket) -> list[Pool]:
    """The pools from which a slot with this bucket draws, without the empty ones."""
    return [pool for pool in Dataset.adapt(dataset).pools(bucket) if len(pool.rows)]


def slot_buckets(data: Any) -> list[Bucket]:
    """Each slot's bucket, from the config's `data` section."""
    slots = zip(data.frame_lens, data.sample_fps, strict=True)
    listed = [Bucket(frames, float(fps), *data.resolution) for frames, fps in slots]
    return [bucket for bucket in listed for _ in range(data.slot_repeats.get(str(bucket.frames), 1))]


def all_buckets(data: Any) -> list[Bucket]:
    """Every distinct bucket, at every size and length. The slots' own come first."""
    sizes, slots = [data.resolution, *data.aspect_buckets], slot_buckets(data)
    lengths = sorted(data.shorter_frame_lens, reverse=True)
    shorter = [Shortened(frames, *slot[1:]) for slot in slots for frames in lengths if frames < slot.frames]
    return list(dict.fromkeys(b._replace(width=w, height=h) for w, h in sizes for b in slots + shorter))


def bucket_to_sample(
    buckets: Sequence[Bucket], frames: int | None, size: tuple[int, int] | None, fps: float | None
) -> Bucket:
    """What is not given comes from the bucket of that length, or else the longest."""
    slot = max(buckets, key=lambda bucket: (bucket.frames == frames, bucket.frames))
    return Bucket(frames or slot.frames, float(fps or slot.fps), *(size or (slot.width, slot.height)))
