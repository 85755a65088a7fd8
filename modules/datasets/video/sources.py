"""The rows of one split: its sources, their weights, and what is held out."""

import bisect
import hashlib
import itertools
import logging
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....utils.config.schema import Source, as_sources
from ....utils.errors import UserError
from ....utils.storage.paths import Location, Storage, normal_path
from ....utils.storage.urls import is_url
from ..listing import Listing, read_listing
from ..listing.files import DEFAULT_FRAME_RATE
from .precut import is_cut_already

log = logging.getLogger(__name__)

AUTO_FRACTION, AUTO_MAX_FRACTION = 0.02, 0.2
AUTO_MIN_ROWS = 20  # a smaller set needs every row for training

Split = Literal["train", "val", "test"]


class Defaults(NamedTuple):
    """What the recipe decides, where a source does not."""

    has_prefix: bool = False
    """With a caption prefix, a file that has no caption needs none."""
    frame_rate: float = DEFAULT_FRAME_RATE

    @classmethod
    def of(cls, data: Any) -> "Defaults":
        """Frame folders play at the fastest rate of the clips' slots, so that no frame repeats."""
        rates = [fps for frames, fps in zip(data.frame_lens, data.sample_fps, strict=True) if frames > 1]
        return cls(bool(data.caption_prefix), max(rates or data.sample_fps))


_PLAIN = Defaults()


class Part(NamedTuple):
    """The rows that a split takes from one source."""

    listing: Listing
    rows: np.ndarray
    source: Source

    def declares(self, split: Split) -> bool:
        """Whether the source sets this split apart from others."""
        return split in self.listing.splits and len(self.listing.splits) > 1


class Rows:
    """Numbers the rows of several parts 0, 1, 2, ..."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = [part for part in parts if len(part.rows)]
        self.starts = list(itertools.accumulate((len(part.rows) for part in self.parts), initial=0))

    @cached_property
    def is_remote(self) -> bool:
        return any(part.listing.is_remote for part in self.parts)

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, row: int) -> tuple[Listing, int]:
        number = bisect.bisect_right(self.starts, row) - 1
        part = self.parts[number]
        return part.listing, int(part.rows[row - self.starts[number]])

    def repeats(self) -> np.ndarray | None:
        """How often training draws each row in one pass, unless that is once for all."""
        own = [(part.listing.repeats, part.rows) for part in self.parts]
        if all(counts is None for counts, _ in own):
            return None
        return np.concatenate(
            [np.ones_like(rows) if counts is None else counts[rows] for counts, rows in own]
        )

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in self.parts:
            digest.update(f"{part.listing.fingerprint()} {part.source.weight}".encode())
            digest.update(part.rows.astype("<i4", copy=False).data)
        return digest.hexdigest()


def read_source(
    source: Source, key: str, split: Split | None, storage: Storage, defaults: Defaults = _PLAIN
) -> Part:
    """`key` is the config key that named the source. A source with one split gives it, whatever its name."""

    def read(split: Split | None, spans: bool | None = source.spans) -> Listing:
        options: dict[str, Any] = {"layout": source.layout, "caption_column": source.caption_column}
        options |= {"names_as_captions": not defaults.has_prefix, "masks": source.masks, "storage": storage}
        options |= {"frame_rate": source.frame_rate, "spans": spans, "crops": source.crops}
        try:
            return read_listing(
                source.path, root=source.root, split=split, default_rate=defaults.frame_rate, **options
            )
        except UserError as error:
            raise UserError(f"{key}: {error}") from None

    try:
        listing = read(split)
    except UserError:
        if split is None or len((listing := read(None)).splits) != 1:
            raise
        log.warning("%s: %s has only a '%s' split, which is used", key, source.path, *listing.splits)
        split = None
    if source.spans is None and is_cut_already(listing):
        listing = read(split, spans=False)
        listing.warnings.append(
            "The files are cut already: each is as long as its span, which lies beyond its end. They are "
            "taken whole. 'spans: false' says so, and 'spans: true' reads the spans all the same"
        )
    return Part(listing, np.arange(len(listing), dtype=np.int32), source)


def read_split(paths: Any, key: str, split: Split | None, storage: Storage, defaults: Defaults) -> list[Part]:
    parts = [read_source(source, key, split, storage, defaults) for source in as_sources(paths)]
    for listing, _, _ in parts:
        log.info("%s: %s rows in %s, read as %s", key, f"{len(listing):,}", listing.path, listing.layout)
        for note in listing.notes:
            log.info("  %s", note)
        for warning in listing.warnings:
            log.warning("%s: %s", key, warning)
    return parts


def stray_masks(parts: Iterable[Part]) -> dict[str, str]:
    """Each mask that belongs to no row, with that reason. Sources may share a folder of masks."""
    by_folder: dict[object, set[str]] = {}
    for listing, _, source in parts:
        own = set(listing.stray_masks)
        folder = source.masks or source.path
        by_folder[folder] = by_folder.get(folder, own) & own
    return dict.fromkeys(
        sorted(set().union(*by_folder.values())), "no sample: it is a mask that matches none"
    )


def read_training(
    paths: Any,
    storage: Storage,
    val_fraction: float | Literal["auto"],
    wanted: int = 0,
    defaults: Defaults = _PLAIN,
) -> tuple[Rows, Rows]:
    """The training and validation rows. A listing's own validation split comes before the hashed one.

    For a small set, `auto` rises towards `wanted` rows.
    """
    train = read_split(paths, "data.path", "train", storage, defaults)
    val = {
        number: read_source(part.source, "data.path", "val", storage, defaults._replace(has_prefix=False))
        for number, part in enumerate(train)
        if val_fraction == "auto" and part.declares("val")
    }
    hashed = [number for number in range(len(train)) if number not in val]
    share = validation_share(val_fraction, sum(train[n].listing.count_files() for n in hashed), wanted)
    for number, held in zip(hashed, _held_out([train[n].listing for n in hashed], share), strict=True):
        part = train[number]
        train[number], val[number] = part._replace(rows=part.rows[~held]), part._replace(rows=part.rows[held])
    for number, other in itertools.permutations(range(len(train)), 2):
        part = train[number]
        train[number] = part._replace(rows=part.rows[~_shared(part, val[other])])

    training, validation = Rows(train), Rows([val[number] for number in sorted(val)])
    if len(validation):
        log.info("%s rows are held out for validation", f"{len(validation):,}")
    if val_fraction and any(train[n].listing.has_excerpts for n in hashed):
        _tell_of_whole_files(share, sum(len(val[n].rows) for n in hashed), [train[n].listing for n in hashed])
    if not len(training):
        raise UserError("data.val_fraction: leaves no rows for training")
    return training, validation


def _tell_of_whole_files(share: float, held: int, listings: Sequence[Listing]) -> None:
    """Spans of one file resemble each other, so files are held out whole, and the rows' share may be off."""
    rows, why = sum(map(len, listings)), "a file's spans stay together"
    if not held and (share or rows >= AUTO_MIN_ROWS):
        level = logging.WARNING if share else logging.INFO
        log.log(level, "No rows are held out: %s, and there are too few files. Give data.val_path", why)
    elif held > max(2 * share, AUTO_MAX_FRACTION) * rows:
        log.warning(
            "%.0f%% of the rows are held out, since %s. data.val_path chooses", 100 * held / rows, why
        )


def read_held_out(paths: Any, split: Split, train: Rows, storage: Storage, defaults: Defaults) -> Rows:
    """The rows of `data.val_path` or `data.test_path`. They are taken as given, even if training has them."""
    key = f"data.{split}_path"
    rows = Rows(read_split(paths, key, split, storage, defaults))
    if shared := sum(_shared(part, other).sum() for part in train.parts for other in rows.parts):
        log.warning("%s: %s of its files are in the training data too", key, f"{shared:,}")
    return rows


def read_declared_test(train: Rows, storage: Storage, defaults: Defaults) -> Rows:
    """The test rows of those training sources that declare a test split."""
    sources = [part.source for part in train.parts if part.declares("test")]
    plain = defaults._replace(has_prefix=False)
    return Rows([read_source(source, "data.path", "test", storage, plain) for source in sources])


def validation_share(fraction: float | Literal["auto"], rows: int, wanted: int = 0) -> float:
    """What `data.val_fraction` means for so many files."""
    if fraction != "auto":
        return fraction
    return max(AUTO_FRACTION, min(AUTO_MAX_FRACTION, wanted / rows)) if rows >= AUTO_MIN_ROWS else 0.0


def plain_paths(paths: Any, storage: Storage) -> list[Location]:
    """The paths of a data path, for a data set of text, whose sources have no further keys."""
    sources = as_sources(paths)
    for source in sources:
        if keys := source.model_dump(exclude_none=True).keys() - {"path"}:
            raise UserError(f"'{min(keys)}' is only for sources of videos and images. Remove it")
    return [storage.locate(source.path) for source in sources]


def _held_out(listings: Sequence[Listing], fraction: float) -> list[np.ndarray]:
    """Which rows are for validation. A row's path alone decides, so adding or moving data changes nothing.

    If that leaves none, the file with the lowest hash is taken. A listing of spans or pairs, which may all
    be of one file, always keeps one for training.
    """
    if fraction == 0:
        return [np.zeros(len(listing), bool) for listing in listings]
    hashes = [_path_hashes(listing) for listing in listings]
    limits = [int(own.max()) if of.shares_files else 2**32 for own, of in zip(hashes, listings, strict=True)]
    spare = (int(own.min()) for own, limit in zip(hashes, limits, strict=True) if int(own.min()) < limit)
    bound = max(int(fraction * 2**32), min(spare, default=-1) + 1)
    return [own < min(bound, limit) for own, limit in zip(hashes, limits, strict=True)]


def _path_hashes(listing: Listing) -> np.ndarray:
    """uint32 `[rows]`, from each path as listed, less the listing's own folder."""
    names: Iterator[bytes] = itertools.chain.from_iterable(
        part.cast("large_binary").to_pylist() for part in _slices(listing.names)
    )
    if is_url(str(listing.path)) or pc.any(pc.starts_with(listing.names, "/")).as_py():
        folder = os.fsencode(f"{listing.path if listing.path.is_dir() else listing.path.parent}/")
        names = (name.removeprefix(folder) for name in names)
    hashes = np.fromiter(map(zlib.crc32, names), np.uint32, len(listing))
    for factor in (0x85EBCA6B, 0xC2B2AE35):  # a CRC is linear, so numbered names need mixing (MurmurHash3's)
        hashes = (hashes ^ hashes >> 15) * np.uint32(factor)
    return hashes


def _shared(part: Part, held: Part) -> np.ndarray:
    """Which rows of `part` name a file that `held` names too. Only equal base names are looked up."""
    (listing, rows, _), (other, others, _) = part, held
    if not len(others):
        return np.zeros(len(rows), bool)
    theirs = _base_names(other.names.take(others))
    found = [np.asarray(pc.is_in(_base_names(s), theirs)) for s in _slices(listing.names, 2**20)]
    same = np.asarray(np.concatenate(found)[rows], bool)
    if same.any():
        suspects = np.asarray(pc.is_in(theirs, _base_names(listing.names.take(rows[same]))))
        files = set(_places(other, others[suspects]))
        same[same] = [place in files for place in _places(listing, rows[same])]
    return same


def _slices(names: pa.Array, size: int = 65536) -> Iterator[pa.Array]:
    return (names[start : start + size] for start in range(0, len(names), size))


def _base_names(names: pa.Array) -> pa.Array:
    """Reversed, which serves as well for comparing and is quicker than a regular expression."""
    return pc.list_element(
        pc.split_pattern(pc.binary_reverse(names.cast("large_binary")), "/", max_splits=1), 0
    )


def _places(listing: Listing, rows: np.ndarray) -> Iterator[tuple[str, int]]:
    return ((normal_path(file.path), file.offset) for file in map(listing.file, rows.tolist()))
