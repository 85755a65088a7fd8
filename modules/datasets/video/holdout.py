"""Which rows are held out by hash, and which rows name a held-out file."""

import itertools
import os
import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..listing import Listing

_SLICE = 65536


def path_hashes(listing: Listing) -> np.ndarray:
    """uint32 `[rows]`, from each path as listed, less the listing's own folder."""
    names: Iterator[bytes] = itertools.chain.from_iterable(
        part.cast("large_binary").to_pylist() for part in _slices(listing.names)
    )
    if pc.any(pc.starts_with(listing.names, "/")).as_py():
        folder = bytes(listing.path if listing.path.is_dir() else listing.path.parent) + b"/"
        names = (name.removeprefix(folder) for name in names)
    hashes = np.fromiter(map(zlib.crc32, names), np.uint32, len(listing))
    for factor in (0x85EBCA6B, 0xC2B2AE35):  # a CRC is linear, so numbered names need mixing (MurmurHash3's)
        hashes = (hashes ^ hashes >> 15) * np.uint32(factor)
    return hashes


def names_same_file(listing: Listing, rows: np.ndarray, other: Listing, others: np.ndarray) -> np.ndarray:
    """Which of `rows` name a file that `others` name too. Only rows with equal base names are looked up."""
    theirs = _base_names(other.names.take(others))
    found = [np.asarray(pc.is_in(_base_names(s), theirs)) for s in _slices(listing.names, 2**20)]
    same = np.asarray(np.concatenate(found)[rows], bool)
    if same.any():
        suspects = np.asarray(pc.is_in(theirs, _base_names(listing.names.take(rows[same]))))
        files = set(_places(other, others[suspects]))
        same[same] = [place in files for place in _places(listing, rows[same])]
    return same


def _slices(names: pa.Array, size: int = _SLICE) -> Iterator[pa.Array]:
    return (names[start : start + size] for start in range(0, len(names), size))


def _base_names(names: pa.Array) -> pa.Array:
    """Reversed, which serves as well for comparing and is quicker than a regular expression."""
    return pc.list_element(
        pc.split_pattern(pc.binary_reverse(names.cast("large_binary")), "/", max_splits=1), 0
    )


def _places(listing: Listing, rows: np.ndarray) -> Iterator[tuple[str, int]]:
    return ((os.path.normpath(file.path), file.offset) for file in map(listing.file, rows.tolist()))
