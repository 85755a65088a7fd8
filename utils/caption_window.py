"""Counts the captions that are longer than an embedder reads."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from .interfaces.components import Embedder
from .interfaces.data import Dataset

BATCH = 1024


class Overlong(NamedTuple):
    cut: int
    total: int
    example: str  # the name of a row that has one

    def __str__(self) -> str:
        return (
            f"Captions longer than the embedder's window, whose ends it never sees: {self.cut:,} of "
            f"{self.total:,}, such as that of {self.example}"
        )


def overlong_captions(embedder: Embedder, dataset: Dataset, rows: Iterable[int]) -> Overlong | None:
    """None if those of these rows all fit."""
    captions = ((row, caption) for row in rows for caption in dataset.captions_of(row))
    cut, total, example = 0, 0, ""
    while batch := list(islice(captions, BATCH)):
        verdicts = embedder.exceeds_window([caption for _, caption in batch])
        long = [row for (row, _), is_cut in zip(batch, verdicts, strict=True) if is_cut]
        cut, total = cut + len(long), total + len(batch)
        example = example or (dataset.name(long[0]) if long else "")
    return Overlong(cut, total, example) if cut else None
