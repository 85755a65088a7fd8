"""From the path of one source to its listing."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from ....utils.errors import UserError, suggest
from ....utils.storage.paths import Location, Storage
from ....utils.text import CODE_PAGES, Encodings, recorded_encodings
from .files import DEFAULT_FRAME_RATE, is_media
from .folder import Read, read_folder
from .formats import LAYOUTS, recognise
from .kinds import with_kinds
from .listing import Listing
from .loose import read_file
from .masks import FOUND_LAYOUTS, with_masks
from .rows import CropFormat, Options, Rows, Split
from .shards import is_pattern, is_shard, match_shards, read_shards
from .unlisted import look_around
from .walk import PREPARED_LISTING, scan

_ROWS_TO_FIND = 4


def read_listing(
    path: str | Location,
    *,
    root: str | Location | None = None,
    layout: str | None = None,
    caption_column: str | None = None,
    split: Split | None = None,
    names_as_captions: bool = True,
    masks: str | Location | Literal[False] | None = None,
    storage: Storage | None = None,
    frame_rate: float | None = None,
    default_rate: float = DEFAULT_FRAME_RATE,
    spans: bool | None = None,
    crops: CropFormat | Literal[False] | None = None,
) -> Listing:
    """List the samples of a folder, a listing file, a media file, a shard or a pattern of shards.

    `root` is where a listing's relative paths start. `layout` and `caption_column` decide where detection
    cannot. `split` selects among the splits that the source declares, and is ignored if it declares none.
    `names_as_captions` gives a loose file without a sidecar its name as a caption. `masks` is a folder of
    loss masks, or False to ignore all masks. Frame folders play at `frame_rate`, or else at `default_rate`.
    Each place may be a URL, which `storage` reads. No media file is decoded.
    """
    storage = storage or Storage()
    path = storage.locate(path)
    if layout is not None and layout not in (layouts := {*LAYOUTS, *FOUND_LAYOUTS}):
        raise UserError(f"Unknown layout '{layout}' for {path}. {suggest(layout, layouts)}")
    try:
        root = None if root is None else storage.locate(root)
        if root is not None and not root.is_dir():
            raise UserError(f"The 'root' of {path} is {root}, which is not a folder.")
        folder = storage.locate(masks).absolute() if masks else None
        if folder is not None and not folder.is_dir():
            raise UserError(f"The 'masks' of {path} is {folder}, which is not a folder.")
        masking: Location | Literal[False] | None = False if masks is False else folder
        options = Options(root, layout, caption_column, split, names_as_captions, masking, storage)
        options = replace(options, frame_rate=frame_rate or default_rate, spans=spans, crops=crops)
        with recorded_encodings() as encodings:
            listing, labelled = _read(path, options)
        listing = with_kinds(_with_encodings(listing, encodings), frame_rate, default_rate)
        listing = with_masks(listing, labelled, options)
        if listing.is_remote:  # so that forked workers inherit the folders' listings, and do not each ask
            for row in range(min(len(listing), _ROWS_TO_FIND)):
                listing.file(row), listing.mask(row)
        return listing
    except OSError as error:
        raise UserError(f"{error.filename or path} cannot be read: {error.strerror}.") from error


def _with_encodings(listing: Listing, encodings: Encodings) -> Listing:
    guessed = encodings.files.keys() & set(CODE_PAGES)
    how = ["text may be read in a code page other than Windows-1252"] * bool(guessed - {"cp1252"})
    advice = ["If one of those lines is garbled, save its file as UTF-8."] * bool(guessed)
    return replace(
        listing, notes=listing.notes + encodings.notes() + advice, differences=listing.differences + how
    )


def _read(path: Location, options: Options) -> Read:
    rows = Rows(options, path if path.is_dir() else path.parent)
    rows.loose.frame_rate = options.frame_rate
    if path.is_dir():
        return read_folder(path, rows)
    if not path.exists() and not is_pattern(path):
        raise UserError(
            f"{path} does not exist." + ("" if path.is_absolute() else f" Looked in {Path.cwd()}.")
        )
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is neither a folder nor a plain file.")
    if not path.exists() or is_shard(path.name):
        layout = _only("webdataset", path, options)
        shards = [path.absolute()] if path.exists() else match_shards(path, options.storage)
        masks = read_shards(shards, _common_folder(shards), rows)
    elif is_media(path.name):
        layout = _only("sidecars", path, options)
        masks = read_file(scan(path.parent), path.name, rows)
    else:
        layout, fill = recognise(path, options)
        fill(rows)
        listing = rows.finish(layout, path)
        if path.name == PREPARED_LISTING and path.with_name("dropped.jsonl").is_file():
            return Read(listing, [])
        return Read(*look_around(listing, [path], options.storage))
    return Read(rows.finish(layout, path), masks)


def _common_folder(paths: list[Location]) -> Location:
    for folder in paths[0].parents:
        if all(path.parts[: len(folder.parts)] == folder.parts for path in paths):
            return folder
    raise UserError(f"{paths[0]} and other shards lie in different buckets. Give each bucket as a source.")


def _only(layout: str, path: Location, options: Options) -> str:
    if options.layout not in (None, layout):
        raise UserError(f"{path} has the {layout} layout, but 'layout' is {options.layout}.")
    if options.root is not None:
        raise UserError(f"'root' is for the paths in a listing file, which {path} is not. Remove it.")
    return layout
