"""`data.caption_prefix`, for a caption and for a data set that knows nothing of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .errors import UserError
from .interfaces.data import Bucket, Dataset, Pool


def prefixed(prefix: str | None, caption: str) -> str:
    if not prefix:
        return caption
    if not caption.strip():
        return prefix.rstrip()
    return prefix + " " * (not prefix[-1].isspace()) + caption


def with_caption_prefix(dataset: Dataset, prefix: str | None) -> Dataset:
    """The data set itself, if there is no prefix or it applies that on its own."""
    return dataset if not prefix or "caption_prefix" in dataset.applied_keys else _Prefixed(dataset, prefix)


@dataclass
class _Prefixed(Dataset):
    """Its first sample is loaded before any model is built, so one without a caption is refused in time."""

    dataset: Dataset
    prefix: str

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> dict[str, Any]:
        sample = self.dataset.load(row, bucket, rng)
        if not (isinstance(sample, Mapping) and isinstance(sample.get("caption"), str)):
            raise UserError("data.caption_prefix: the samples of data.dataset have no text under 'caption'")
        return {**sample, "caption": prefixed(self.prefix, sample["caption"])}

    def held_out(self, split: Literal["val", "test"]) -> Dataset | None:
        other = self.dataset.held_out(split)
        return _Prefixed(Dataset.adapt(other), self.prefix) if other else None

    def __len__(self) -> int:
        return len(self.dataset)

    def expect_rows(self, rows: Iterable[int]) -> None:
        self.dataset.expect_rows(rows)

    def collate(self, samples: list[Any]) -> Any:
        return self.dataset.collate(samples)

    def name(self, row: int) -> str:
        return self.dataset.name(row)

    def row_fields(self, row: int) -> Mapping[str, Any]:
        return self.dataset.row_fields(row)

    def captions_of(self, row: int) -> list[str]:
        return [prefixed(self.prefix, caption) for caption in self.dataset.captions_of(row)]

    def reading_changes(self) -> Sequence[str]:
        return self.dataset.reading_changes()

    def repeated_draws(self) -> int:
        return self.dataset.repeated_draws()

    def fingerprint(self) -> str:
        return self.dataset.fingerprint()

    def pools(self, bucket: Bucket) -> list[Pool]:
        return self.dataset.pools(bucket)

    def vocabulary(self) -> Any:
        return self.dataset.vocabulary()

    def describe(self) -> str:
        return self.dataset.describe()

    def stray_files(self) -> Mapping[str, str]:
        return self.dataset.stray_files()

    def close(self) -> None:
        self.dataset.close()
