"""Pairs a listing's rows with their loss masks, and keeps those masks from being samples."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....utils.errors import UserError
from ....utils.media.types import MediaFile
from ....utils.storage.paths import Location, Storage, real_path
from .files import LooseFiles, MaskFiles, ShardFiles, printable, split_suffix
from .listing import Listing
from .sidecars import files_below, fold_name

_LABEL = r"(?i)(-masklabel|\.mask)(\.\w+)$"  # OneTrainer's name for a mask, and WebDataset's
_MASK_FOLDER = r"(?i)(^|/)(loss_?)?masks?/"


def likely_masks(listing: Listing) -> list[str]:
    """The rows that were found, not listed, and are named as masks usually are."""
    if listing.layout not in ("sidecars", "webdataset"):
        return []
    likely = pc.match_substring_regex(listing.names, f"{_LABEL}|{_MASK_FOLDER}")
    return list(listing.names.filter(likely).to_pylist())


def with_masks(listing: Listing, folder: Location | None, storage: Storage) -> Listing:
    """`listing` has the masks of its own column, if any. Its other rows get theirs from `folder`."""
    rows = len(listing)
    if (listed := listing.masks) is not None:
        is_other = pc.not_equal(listing.names, listed.names)
        listing = listing.only(~np.asarray(pc.is_in(listing.names, listed.names.filter(is_other))))
    if folder is not None:
        listing = _with_folder(listing, folder, storage)
    if listing.masks is None:
        return listing
    if not len(listing):
        raise UserError(f"{listing.path} has no samples: all of its files are masks.")
    masked = pc.sum(pc.not_equal(listing.masks.names, "")).as_py()
    notes = [f"Rows with a loss mask: {masked:,} of {len(listing):,}."]
    notes += [f"Files that are masks, and so no samples: {rows - len(listing):,}."] * (rows > len(listing))
    return replace(listing, notes=listing.notes + notes)


def _with_folder(listing: Listing, folder: Location, storage: Storage) -> Listing:
    is_label = np.asarray(pc.match_substring_regex(listing.names, _LABEL))
    is_inside = _lie_in(listing, folder)
    holds_samples = is_inside[~is_label].all()  # then only their names tell the masks apart
    found = {listing.name(row): listing.file(row) for row in np.flatnonzero(is_label).tolist()}
    found |= {} if holds_samples else dict(files_below(folder, storage))
    listing = listing.only(~(is_label if holds_samples else is_label | is_inside))

    listed = listing.masks
    if listed is None and not found:
        wanted = "files such as a-masklabel.png beside the samples" if holds_samples else "pictures or videos"
        raise UserError(f"'masks' is {folder}, which has no {wanted}.")
    names = listed.names.to_pylist() if listed else [""] * len(listing)
    used = {_real(mask) for row in range(len(listing)) if (mask := listing.mask(row))}
    loose = listed.loose if listed else LooseFiles(storage, str(folder), search=False)
    shards: dict[str, int] = {}
    spans = np.full((len(listing), 3), -1, np.int64)
    for row, file in _pairs(listing, found, [row for row, name in enumerate(names) if not name]):
        used.add(_real(file))
        if file.size is None:  # it is no member of a tar
            names[row] = printable(file.path)
            loose.exact |= {names[row]: file.path} if names[row] != file.path else {}
        else:
            names[row] = f"/{file.member}"
            spans[row] = shards.setdefault(file.path, len(shards)), file.offset, file.size
    members = ShardFiles(storage, list(shards), [""] * len(shards), spans) if shards else None
    strays = {_real(file): str(file) for file in found.values() if _real(file) not in used}
    masks = MaskFiles(pa.array(names, pa.large_string()), loose, members)
    return replace(listing, masks=masks, stray_masks=[*strays.values()])


def _lie_in(listing: Listing, folder: Location) -> np.ndarray:
    real = real_path(str(folder)).rstrip("/") + "/"
    is_inside = cache(lambda parent: f"{real_path(parent)}/".startswith(real))
    return np.array(
        [is_inside(listing.file(row).path.rpartition("/")[0]) for row in range(len(listing))], bool
    )


def _real(file: MediaFile) -> tuple[str, int]:
    return real_path(file.path), file.offset


def _pairs(listing: Listing, masks: dict[str, MediaFile], rows: list[int]) -> Iterator[tuple[int, MediaFile]]:
    """Each of `rows` that has a mask. `x/y/a.mp4` looks for `x/y/a`, then for `y/a` and `a`.

    A mask goes to the rows that have to drop the fewest folders for it.
    """
    by_stem = defaultdict(list)
    for name, file in masks.items():
        by_stem[fold_name(split_suffix(re.sub(_LABEL, r"\2", name))[0])].append(file)
    claims: dict[str, list[tuple[int, int]]] = defaultdict(list)  # the folders dropped, and the row
    for row in rows:
        parts = fold_name(listing.name(row)).split("/")
        endings = ("/".join(parts[dropped:]) for dropped in range(len(parts)))
        stems = ((n, stem) for n, end in enumerate(endings) for stem in (end, split_suffix(end)[0]))
        if claim := next(((dropped, stem) for dropped, stem in stems if stem in by_stem), None):
            claims[claim[1]].append((claim[0], row))
    for stem, claimed in claims.items():
        fewest, _ = min(claimed)
        owners = [row for dropped, row in claimed if dropped == fewest]
        by_folder = {listing.name(row).rpartition("/")[0]: listing.name(row) for row in owners}
        if len(by_folder) > 1:
            one, other, *_ = by_folder.values()
            raise UserError(
                f"{by_stem[stem][0]} could be the mask of {one} or of {other}. "
                "Give 'masks' the same sub-folders as the samples."
            )
        for row in owners:  # where a picture and a video share a stem, each takes a mask of its own kind
            yield row, max(by_stem[stem], key=lambda file: file.is_image == listing.is_image[row])
