"""Which layout a folder has: a listing file, shards, or media files with sidecars."""

import re
from itertools import islice
from typing import NamedTuple

from ....utils.errors import UserError
from ....utils.media.types import MediaFile
from ....utils.storage.paths import Location, Storage, relative
from ....utils.text import recorded_encodings
from .files import is_media, mentions_media, printable, split_suffix
from .formats import RECOGNISERS, recognise
from .frame_folders import Clip, find_clips
from .leftovers import Leftovers
from .lines import PAIRED_FILES, PATH_FILES, is_companion
from .listing import Listing
from .loose import read_loose
from .masks import FOUND_LAYOUTS
from .rows import SPLIT_NAMES, NotAListing, Options, Reading, Rows, Split
from .shards import COMPRESSED_SUFFIXES, is_shard, read_shards
from .sidecars import Sidecars, content, is_caption_file, read_caption
from .unlisted import look_around
from .walk import PREPARED_LISTING, Folder, scan, walk

_LISTING_STEMS = {"metadata", "list", "annotations", "captions", "data", "dataset", *SPLIT_NAMES}
_FILES_TO_TRY = 100
_ROWS_TO_PROBE = 20

Readings = dict[Location, Reading]
Refusals = dict[Location, UserError]


class Read(NamedTuple):
    listing: Listing
    labelled: list[MediaFile]
    """The files beside its own that are named as masks."""


def read_folder(path: Location, rows: Rows) -> Read:
    top, options = scan(path), rows.options
    readings: Readings = {}
    refusals: Refusals = {}
    wants_listing = options.layout not in FOUND_LAYOUTS
    if top.is_prepared and wants_listing:
        layout, fill = _prepared(top, options)
        fill(rows)
        return Read(rows.finish(layout, path), [])
    if top.is_prepared:  # its clips may be read as loose files, but not the pictures of its pages
        top = top._replace(folders=[name for name in top.folders if name != "review"])
    if wants_listing:
        _try_files(top, options, readings, refusals)
    skipped: list[Folder] = []
    folders = [] if readings else list(walk(top, skipped, options.masks or None))
    for folder in folders[1:] if wants_listing else []:
        _try_files(folder, options, readings, refusals)
    rows.notes += [f"Skipped the run folder {printable(f.prefix)}" for f in skipped if not f.is_prepared]
    prepared = [folder for folder in skipped if folder.is_prepared]
    has_data = readings or any(is_media(name) or is_shard(name) for f in folders for name in f.files)
    if prepared and wants_listing and not has_data:
        readings = {folder.path / PREPARED_LISTING: _prepared(folder, options) for folder in prepared}
        return Read(_read_nested(folders, readings, rows), [])
    for folder in prepared:
        rows.warn("Folders from 'cineloom prepare' skipped (give one as 'path')", printable(folder.prefix))
    if readings:
        for file, error in refusals.items():
            if _is_usual_name(file.name) and not isinstance(error, NotAListing):
                raise error
        _note_refusals(refusals, rows)
        # These layouts are published in a folder beside their pictures, and know where to look.
        apart = {reading.layout for reading in readings.values()} <= {"coco", "flickr8k"}
        if not folders or (apart and len({file.parent for file in readings}) == 1):
            listing = _read_listings(top, readings, rows)
        else:
            listing = _read_nested(folders, readings, rows)
        return Read(*look_around(listing, [*readings], options.storage))
    if wants_listing and options.layout:
        reason = f" {next(iter(refusals.values()))}" if refusals else ""
        raise UserError(f"{path} holds no listing of the {options.layout} layout.{reason}")
    return _read_files(folders, refusals, rows)


def _prepared(folder: Folder, options: Options) -> Reading:
    if PREPARED_LISTING not in folder.files:
        raise UserError(f"{folder.path} has no {PREPARED_LISTING} yet. Run 'cineloom prepare' on to its end.")
    return recognise(folder.path / PREPARED_LISTING, options)


def _try_files(folder: Folder, options: Options, readings: Readings, refusals: Refusals) -> None:
    """Sort the files that could be listings into those that are and those that are not."""
    names = [name for name in folder.files if split_suffix(name)[1] in RECOGNISERS]
    if not names:
        return
    owners = [name for name in folder.files if is_media(name) or is_shard(name)]
    taken = {stem.casefold() for name in owners for stem in (name, split_suffix(name)[0])}
    # `train.txt` beside `train.mp4` may be either, so its content decides.
    likely = [name for name in names if _is_usual_name(name)]
    others = [name for name in names if split_suffix(name)[0].casefold() not in taken and name not in likely]
    others.sort(key=lambda name: split_suffix(name)[1] == ".txt")
    for name in islice(likely + others, _FILES_TO_TRY):
        path = folder.path / name
        if not path.is_file():
            continue
        try:
            with recorded_encodings():  # a file that is only tried is not worth a note
                reading = recognise(path, options)
        except UserError as error:
            if split_suffix(name)[0].casefold() not in taken:
                refusals[path] = error
        else:
            # A layout of several files counts once.
            is_partner = reading.layout == "two_files" and name.lower() not in PATH_FILES
            if not (is_partner or (reading.layout == "flickr8k" and is_companion(path))):
                readings[path] = reading


def _is_usual_name(name: str) -> bool:
    return split_suffix(name)[0].lower() in _LISTING_STEMS or name.lower() in PAIRED_FILES


def _split_of(name: str) -> Split | None:
    """The split that a file or folder is named for, as in `train.csv` or `results_val.csv`."""
    splits = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def _read_listings(top: Folder, readings: Readings, rows: Rows) -> Listing:
    """One listing, or one for each split."""
    splits = {path: _split_of(path.stem) for path in readings}
    if len(readings) > 1 and (None in splits.values() or len(set(splits.values())) < len(readings)):
        raise _several(top.path, readings)
    for path, reading in readings.items():
        split = splits[path] if len(readings) > 1 else None
        if split is None or rows.declare(split):
            reading.fill(rows)
    rows.notes.append(f"Read {', '.join(printable(path.name) for path in readings)}.")
    first, reading = next(iter(readings.items()))
    listing = rows.finish(reading.layout, top.path)
    if rows.options.layout is None and (rival := _rival(top, listing, [*readings], rows.options.storage)):
        raise UserError(
            f"{top.path} holds both {first.name} (layout: {reading.layout}) and {rival}. "
            "Choose with 'layout'."
        )
    return listing


def _read_nested(folders: list[Folder], readings: Readings, rows: Rows) -> Listing:
    """Hugging Face's `train/metadata.csv`, `test/metadata.csv` and so on."""
    top = folders[0].path
    parents = {path.parent for path in readings}
    if len(parents) < len(readings):
        raise _several(top, readings)
    outside = (f for f in folders if parents.isdisjoint((f.path, *f.path.parents)))
    if stray := next((f.prefix + name for f in outside for name in f.files if is_media(name)), None):
        first = relative(next(iter(readings)), top)
        raise UserError(
            f"{top} has a listing in a sub-folder, {first}, and media outside it, such as {stray}. Give the "
            "listing as 'path' (with 'root' if its names start elsewhere), or set 'layout: sidecars'."
        )
    splits = {path: SPLIT_NAMES.get(relative(path, top).partition("/")[0].lower()) for path in readings}
    declared = None not in splits.values() and len(set(splits.values())) > 1
    for path, reading in readings.items():
        if not (declared and (split := splits[path])) or rows.declare(split):
            rows.prefix = printable(relative(path.parent, top))
            rows.loose.listing_folders.add(rows.prefix)
            reading.fill(rows)
    rows.count("Listings found in sub-folders", len(readings))
    return rows.finish(next(iter(readings.values())).layout, top)


def _read_files(folders: list[Folder], refusals: Refusals, rows: Rows) -> Read:
    """Shards or loose media."""
    top, layout = folders[0].path, rows.options.layout
    wants_shards = layout in (None, "webdataset")
    shards = [f.path / name for f in folders for name in f.files if is_shard(name) and wants_shards]
    loose = (
        f.prefix + name for f in folders for name in f.files if is_media(name) and layout != "webdataset"
    )
    media = next(loose, None)
    if media:  # A compressed archive beside media is the download that they came from.
        shards = [shard for shard in shards if not shard.name.lower().endswith(COMPRESSED_SUFFIXES)]
    if shards and media:
        raise UserError(
            f"{top} holds shards such as {shards[0].name} (layout: webdataset) and loose files such as "
            f"{media} (layout: sidecars). Choose with 'layout'."
        )
    if shards:
        masks = read_shards(shards, top, rows)
        leftovers = Leftovers()
        for folder in folders:
            leftovers.add((name for name in folder.files if not is_shard(name)), folder.prefix)
        leftovers.report(rows)
        return Read(rows.finish("webdataset", top), masks)
    clips = find_clips(folders, rows)
    if layout == "frame_folders" and not clips:
        raise UserError(
            f"{top} has no folder of numbered pictures without captions of their own (layout: {layout})."
        )
    of_clips = _caption_files(clips)
    refusals = {path: error for path, error in refusals.items() if path not in of_clips}
    # File names must not stand in for the captions of a listing that failed to read.
    if not of_clips and not any(map(_first_sidecar, folders)):
        for path, error in refusals.items():
            if _is_usual_name(path.name) or not isinstance(error, NotAListing):
                raise UserError(f"{error} To ignore that file, set 'layout: sidecars'.") if media else error
    if not media:
        raise UserError(
            f"{top} has no samples. Looked for video and image files, .tar shards, and a listing such as "
            "metadata.csv, list.txt or videos.txt with prompt.txt."
        )
    if rows.options.root is not None:
        raise UserError(f"'root' is for the paths in a listing file, but {top} has none. Remove it.")
    _note_refusals(refusals, rows)
    layout, masks = read_loose(folders, clips, rows)
    return Read(rows.finish(layout, top), masks)


def _caption_files(clips: dict[str, Clip]) -> set[Location]:
    """Those of frame folders. `train.txt` beside `train/` may instead list its pictures."""
    return {
        path
        for clip in clips.values()
        for path in clip.sidecars
        if is_caption_file(path) and not (_is_usual_name(path.name) and mentions_media(_caption_in(path)))
    }


def _caption_in(path: Location) -> str:
    with recorded_encodings():
        return "".join(read_caption([content(path)], Options()).captions or []).strip()


def _several(top: Location, readings: Readings) -> UserError:
    shown = [f"{relative(path, top)} (layout: {found.layout})" for path, found in islice(readings.items(), 6)]
    return UserError(
        f"{top} holds several listings: {', '.join(shown)}{', ...' * (len(readings) > 6)}. "
        "Give one of them as 'path', or choose with 'layout'."
    )


def _note_refusals(refusals: Refusals, rows: Rows) -> None:
    tables = [
        error
        for path, error in refusals.items()
        if path.suffix.lower() != ".txt" or not isinstance(error, NotAListing)
    ]
    for error in tables[:3]:
        rows.notes.append(f"Not used as a listing: {error}")
    rows.count("Further files not used as a listing", len(tables[3:]))


def _first_sidecar(folder: Folder) -> Location | None:
    sidecars = Sidecars(name for name in folder.files if split_suffix(name)[1] != ".json")
    found = (sidecar for name in folder.files if is_media(name) for sidecar in sidecars.of(name))
    return next((folder.path / name for name in found), None)


def _rival(top: Folder, listing: Listing, listings: list[Location], storage: Storage) -> str | None:
    """Another reading of the folder that disagrees with the listing, judged by the first few rows."""
    own = {path.name.lower() for path in listings} | set(PAIRED_FILES)
    files = [listing.file(row).path for row in range(min(len(listing), _ROWS_TO_PROBE))]
    present = [(row, storage.locate(file)) for row, file in enumerate(files) if storage.is_file(file)]
    for row, file in present:
        sidecar = file.with_suffix(".txt")
        exists = sidecar.name.lower() not in own and sidecar.is_file()
        # A span has a caption of its own, and an empty or bad file is no rival.
        caption = _caption_in(sidecar) if exists and listing.excerpt(row) is None else ""
        if caption and caption not in listing.captions(row):
            return f"other captions in files such as {sidecar.name} (layout: sidecars)"
    if present:
        return None
    # The listing's files are not here, so it may only describe the data, or have strayed in.
    if stray := _first_sidecar(top._replace(files=[name for name in top.files if name.lower() not in own])):
        return f"caption files such as {stray.name} (layout: sidecars)"
    return next((f"shards such as {name} (layout: webdataset)" for name in top.files if is_shard(name)), None)
