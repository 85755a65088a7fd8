"""What lies in the folders of a listing's files, and is not in the listing."""

import os
from dataclasses import replace
from pathlib import Path

from ....utils.media.types import MediaFile
from ....utils.storage.paths import Location, Storage, normal_path
from .files import media_file, printable, split_suffix
from .labels import sort_media
from .listing import Listing
from .sidecars import TEXT_SUFFIXES, Sidecars, fold_name
from .walk import Folder, scan

_MAX_ROWS = 100_000
_MAX_FOLDERS, _MAX_REMOTE_FOLDERS = 2000, 20


def look_around(listing: Listing, own: list[Location], storage: Storage) -> tuple[Listing, list[MediaFile]]:
    """The listing with counts of the files that it leaves out, and the masks that lie beside its files.

    `own` are the listing files. Only names are compared, and only folders at or below the source are counted.
    """
    is_folder = listing.path.is_dir()
    home = storage.locate(normal_path(str((listing.path if is_folder else listing.path.parent).absolute())))
    names = listing.names.to_pylist() if len(listing) <= _MAX_ROWS else None
    if names is None or (folders := _folders(listing, names, home, is_folder, storage)) is None:
        note = "The listing is too large to look for masks and unlisted files beside its own."
        return replace(listing, notes=[*listing.notes, note]), []
    if listing.masks is not None:
        names += listing.masks.names.to_pylist()
    if listing.has_pairs:
        names += listing.extras["rejected"].drop_null().to_pylist()
    bases = {fold_name(name.rstrip("/").rpartition("/")[2]) for name in names}
    # An id stands for a video in any container.
    bases |= {base.removesuffix(".mp4") for base in bases}
    own_names = {path.name for path in own}
    masks: list[MediaFile] = []
    unlisted: list[str] = []
    captions: list[str] = []
    for folder in folders:
        media, labels = sort_media(folder.files)
        masks += (media_file(storage, str(folder.path / name)) for name in labels)
        if (folder.path != home and home not in folder.path.parents) or fold_name(folder.name) in bases:
            continue
        texts = (n for n in folder.files if split_suffix(n)[1] in TEXT_SUFFIXES and n not in own_names)
        sidecars = Sidecars(texts)
        for name in media:
            if bases.isdisjoint((folded := fold_name(name), split_suffix(folded)[0])):
                unlisted.append(str(folder.path / name))
            captions += (str(folder.path / sidecar) for sidecar in sidecars.of(name))
    counted = {
        # Each split leaves out the files of the others.
        "Media files that the listing leaves out": unlisted if len(listing.splits) < 2 else [],
        "Caption files not used, since the listing gives the captions": captions,
    }
    lines = [
        f"{what}: {len(found):,}, such as {printable(found[0])}" for what, found in counted.items() if found
    ]
    if is_folder:
        return replace(listing, warnings=listing.warnings + lines), masks
    return replace(listing, notes=listing.notes + lines), masks  # naming one listing is a choice


def _folders(
    listing: Listing, names: list[str], home: Location, is_folder: bool, storage: Storage
) -> list[Folder] | None:
    """Those of the rows' files, and a source folder with those right below it. None if they are too many."""
    limit = _MAX_REMOTE_FOLDERS if listing.is_remote else _MAX_FOLDERS
    # Pictures and videos of one listed folder may lie apart, in `images/` and `videos/`.
    examples = {(name.rpartition("/")[0], listing.is_image[row]): row for row, name in enumerate(names)}
    if len(examples) > limit:
        return None
    paths = {storage.locate(normal_path(listing.file(row).path)).parent for row in examples.values()}
    if is_folder:
        paths |= {home, *(home / name for name in scan(home).folders[:limit])}
    found = []
    for path in sorted(paths, key=lambda path: path.parts):
        # A folder may give its files by name and still refuse to list them.
        if storage.is_dir(str(path)) and (not isinstance(path, Path) or os.access(path, os.R_OK)):
            found.append(scan(path))
    return [folder for folder in found if not (folder.is_run or folder.is_prepared)]
