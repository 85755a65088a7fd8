"""Pairs a listing's rows with their loss masks, and keeps those masks from being samples."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....utils.errors import UserError
from ....utils.media.types import MediaFile
from ....utils.storage.paths import Location, Storage, normal_path, real_path
from .files import LooseFiles, MaskFiles, ShardFiles, is_media, media_file, printable, split_suffix
from .labels import MASK_LABEL
from .listing import Listing
from .rows import Options
from .sidecars import fold_name
from .walk import files_below

FOUND_LAYOUTS = ("sidecars", "kohya", "frame_folders", "webdataset")
_MASK_FOLDER = r"(?i)(^|/)(loss_?)?masks?/"

Pairs = Iterable[tuple[int, MediaFile]]


def with_masks(listing: Listing, labelled: list[MediaFile], options: Options) -> Listing:
    """`listing` has the masks of its own column, if any.

    Its other rows get theirs from the folder in `options`, or else from the `labelled` files beside them.
    """
    rows = len(listing) + len(labelled) * (listing.layout in FOUND_LAYOUTS)
    if (listed := listing.masks) is not None:
        is_other = pc.not_equal(listing.names, listed.names)
        listing = listing.only(~np.asarray(pc.is_in(listing.names, listed.names.filter(is_other))))
    if listing.layout not in FOUND_LAYOUTS and (labelled or options.masks):
        is_label = np.asarray(pc.match_substring_regex(listing.names, MASK_LABEL))
        labelled = labelled + [listing.file(row).whole() for row in np.flatnonzero(is_label).tolist()]
        listing = listing.only(~is_label)
    if labelled and (options.masks is not False or rows > len(listing)):
        how = "files such as a-masklabel.png and a.mask.png are loss masks, and no samples"
        listing = replace(listing, differences=[*listing.differences, how])
    if options.masks is False:
        notes = [f"Masks not used, since 'masks' is false: {len(labelled):,}."] * bool(labelled)
        return replace(listing, notes=listing.notes + notes)
    in_folder: dict[str, MediaFile] = {}
    if options.masks:
        listing, in_folder = _from_folder(listing, options.masks, labelled, options.storage)
    if not len(listing):
        raise UserError(f"{listing.path} has no samples: all of its files are masks.")
    listing = _paired(listing, in_folder, labelled, options)
    notes = []
    if listing.masks is not None:
        masked = pc.sum(pc.not_equal(listing.masks.names, "")).as_py()
        notes += [f"Rows with a loss mask: {masked:,} of {len(listing):,}."]
    notes += [f"Files that are masks, and so no samples: {rows - len(listing):,}."] * (rows > len(listing))
    return replace(listing, notes=listing.notes + notes, warnings=listing.warnings + _suspects(listing))


def _suspects(listing: Listing) -> list[str]:
    """A folder's name does not make masks of its pictures, which may show carnival masks."""
    if listing.layout not in FOUND_LAYOUTS:
        return []
    if not len(likely := listing.names.filter(pc.match_substring_regex(listing.names, _MASK_FOLDER))):
        return []
    return [
        f"{len(likely):,} files, such as {likely[0]}, lie in a folder named for masks but are trained on as "
        f"samples. If they are loss masks, give their folder: {{path: {listing.path}, masks: FOLDER}}. "
        "If not, set 'masks: false'"
    ]


def _from_folder(
    listing: Listing, folder: Location, labelled: list[MediaFile], storage: Storage
) -> tuple[Listing, dict[str, MediaFile]]:
    """The rows that are no masks, and the folder's masks by name."""
    is_inside = _lie_in(listing, folder)
    holds_samples = is_inside.all()  # then only their names tell the masks apart
    found = {} if holds_samples else dict(files_below(folder, storage))
    if listing.masks is None and not found and not labelled:
        wanted = "files such as a-masklabel.png beside the samples" if holds_samples else "pictures or videos"
        raise UserError(f"'masks' is {folder}, which has no {wanted}.")
    listing = listing if holds_samples else listing.only(~is_inside)
    # A clip that is a folder of frames may have such a folder as its mask.
    bare = (name for name in listing.names.filter(~listing.is_image).to_pylist() if not is_media(name))
    clips = {fold_name(name.rstrip("/").rpartition("/")[2]) for name in bare}
    for name in list(found) if clips else ():
        if fold_name((parent := name.rpartition("/")[0]).rpartition("/")[2]) in clips:
            found[f"{parent}.frames"] = media_file(storage, found.pop(name).path.rpartition("/")[0])
    return listing, found


def _paired(
    listing: Listing, in_folder: dict[str, MediaFile], labelled: list[MediaFile], options: Options
) -> Listing:
    if not in_folder and not labelled:
        return listing
    listed, storage = listing.masks, options.storage
    names = listed.names.to_pylist() if listed else [""] * len(listing)
    used = {_real(mask) for row in range(len(listing)) if (mask := listing.mask(row))}
    loose = listed.loose if listed else LooseFiles(storage, str(options.masks or listing.path), search=False)
    loose.frame_rate = options.frame_rate
    shards: dict[str, int] = {}
    spans = np.full((len(listing), 3), -1, np.int64)
    bare = [row for row, name in enumerate(names) if not name]
    for row, file in (
        dict(_beside(listing, labelled, bare)) | dict(_pairs(listing, in_folder, bare))
    ).items():
        used.add(_real(file))
        if file.size is None:  # it is no member of a tar
            names[row] = printable(file.path)
            loose.exact[names[row]] = file.path
            loose.names_urls |= file.is_remote
        else:
            names[row] = f"/{file.member}"
            spans[row] = shards.setdefault(file.path, len(shards)), file.offset, file.size
    members = ShardFiles(storage, list(shards), [""] * len(shards), spans) if shards else None
    # A listing may leave out the samples of the masks around it.
    candidates = [*in_folder.values(), *(labelled if listing.layout in FOUND_LAYOUTS else ())]
    strays = {_real(file): str(file) for file in candidates if _real(file) not in used}
    masks = MaskFiles(pa.array(names, pa.large_string()), loose, members) if any(names) or in_folder else None
    return replace(listing, masks=masks, stray_masks=[*strays.values()])


def _beside(listing: Listing, labelled: list[MediaFile], rows: list[int]) -> Pairs:
    """Each of `rows` whose file has a labelled mask in its own folder or shard."""
    by_stem = defaultdict(list)
    for mask in labelled:
        by_stem[re.sub(MASK_LABEL, "", _folded(mask))].append(mask)
    for row in rows if labelled else ():
        name = _folded(file := listing.file(row))
        stems = [name] if file.frame_rate else [name, split_suffix(name)[0]]
        stems += [re.sub(r"\.[^/]*$", "", name)] if file.member else []  # WebDataset's key
        if masks := next((by_stem[stem] for stem in stems if stem in by_stem), None):
            yield row, _of_kind(masks, listing.is_image[row])


def _folded(file: MediaFile) -> str:
    return fold_name(normal_path(file.path) + (f"/{file.member}" if file.member else ""))


def _of_kind(masks: list[MediaFile], is_image: bool) -> MediaFile:
    """Where a picture and a video share a stem, each takes a mask of its own kind."""
    return max(masks, key=lambda file: file.is_image == is_image)


def _lie_in(listing: Listing, folder: Location) -> np.ndarray:
    real = real_path(str(folder)).rstrip("/") + "/"
    is_inside = cache(lambda parent: f"{real_path(parent)}/".startswith(real))
    return np.array(
        [is_inside(listing.file(row).path.rpartition("/")[0]) for row in range(len(listing))], bool
    )


def _real(file: MediaFile) -> tuple[str, int]:
    return real_path(file.path), file.offset


def _pairs(listing: Listing, masks: dict[str, MediaFile], rows: list[int]) -> Pairs:
    """Each of `rows` that has a mask. `x/y/a.mp4` looks for `x/y/a`, then for `y/a` and `a`.

    A mask goes to the rows that have to drop the fewest folders for it.
    """
    by_stem = defaultdict(list)
    for name, file in masks.items():
        by_stem[fold_name(split_suffix(re.sub(MASK_LABEL, r"\2", name))[0])].append(file)
    claims: dict[str, list[tuple[int, int]]] = defaultdict(list)  # the folders dropped, and the row
    for row in rows if masks else ():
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
        for row in owners:
            yield row, _of_kind(by_stem[stem], listing.is_image[row])
