"""The rows of one split: its sources, their weights, and the validation rows held out by hash."""

import bisect
import hashlib
import itertools
import logging
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ...utils.config.schema import Source, as_sources
from ...utils.errors import UserError
from .listing import Listing, read_listing

log = logging.getLogger(__name__)

AUTO_FRACTION = 0.02
AUTO_MIN_ROWS = 20  # a smaller set needs every row for training
_SLICE = 65536

Split = Literal["train", "val", "test"]


class Part(NamedTuple):
    """The rows that a split takes from one source."""

    listing: Listing
    rows: np.ndarray
    weight: float | None


class Rows:
    """Numbers the rows of several parts 0, 1, 2, ..."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = [part for part in parts if len(part.rows)]
        self.starts = list(itertools.accumulate((len(part.rows) for part in self.parts), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, row: int) -> tuple[Listing, int]:
        number = bisect.bisect_right(self.starts, row) - 1
        part = self.parts[number]
        return part.listing, int(part.rows[row - self.starts[number]])

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in self.parts:
            digest.update(f"{part.listing.fingerprint()} {part.weight}".encode())
            digest.update(part.rows.astype("<i4", copy=False).data)
        return digest.hexdigest()


def read_source(source: Source, key: str, split: Split | None) -> Part:
    """`key` is the config key that named the source."""
    root = Path(source.root) if source.root else None
    try:
        listing = read_listing(
            Path(source.path),
            root=root,
            layout=source.layout,
            caption_column=source.caption_column,
            split=split,
        )
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    return Part(listing, np.arange(len(listing), dtype=np.int32), source.weight)


def read_split(paths: Any, key: str, split: Split | None) -> list[Part]:
    parts = [read_source(source, key, split) for source in as_sources(paths)]
    for listing, _, _ in parts:
        log.info("%s: %s rows in %s, read as %s", key, f"{len(listing):,}", listing.path, listing.layout)
        for note in listing.notes:
            log.info("  %s", note)
    return parts


def read_training(paths: Any, val_fraction: float | Literal["auto"]) -> tuple[Rows, Rows]:
    """The training and validation rows. A listing's own validation split comes before the hashed one."""
    train, val = [], []
    for source, part in zip(as_sources(paths), read_split(paths, "data.path", "train"), strict=True):
        if "val" in part.listing.splits and val_fraction == "auto":
            train.append(part)
            val.append(read_source(source, "data.path", "val"))
        else:
            held = held_out_by_hash(part.listing, val_fraction)
            train.append(part._replace(rows=part.rows[~held]))
            val.append(part._replace(rows=part.rows[held]))
    if held_rows := len(Rows(val)):
        log.info("%s rows are held out for validation", f"{held_rows:,}")
    if not len(Rows(train)):
        raise UserError("data.val_fraction: leaves no rows for training")
    return Rows(train), Rows(val)


def read_declared_test(paths: Any, train: Rows) -> Rows:
    """The test rows of those training sources that declare a test split."""
    if not any("test" in part.listing.splits for part in train.parts):
        return Rows([])
    parts = [read_source(source, "data.path", "test") for source in as_sources(paths)]
    return Rows([part for part in parts if "test" in part.listing.splits])


def held_out_by_hash(listing: Listing, fraction: float | Literal["auto"]) -> np.ndarray:
    """Which rows are for validation. A row's path alone decides, so adding or moving data changes nothing.

    If that leaves none, the row with the lowest hash is taken.
    """
    if fraction == "auto":
        fraction = AUTO_FRACTION if len(listing) >= AUTO_MIN_ROWS else 0.0
    if fraction == 0:
        return np.zeros(len(listing), bool)
    slices = (listing.names[start : start + _SLICE] for start in range(0, len(listing), _SLICE))
    names = itertools.chain.from_iterable(part.cast("large_binary").to_pylist() for part in slices)
    hashes = np.fromiter(map(zlib.crc32, names), np.uint32, len(listing))
    for factor in (0x85EBCA6B, 0xC2B2AE35):  # a CRC is linear, so numbered names need mixing (MurmurHash3's)
        hashes = (hashes ^ hashes >> 15) * np.uint32(factor)
    return (hashes < int(fraction * 2**32)) | (hashes == hashes.min())
