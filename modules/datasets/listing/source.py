"""From the path of one source to its listing."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from ....utils.errors import UserError, suggest
from ....utils.media.types import MediaFile
from ....utils.storage.paths import Location, Storage
from ....utils.text import CODE_PAGES, Encodings, read_text, recorded_encodings
from .files import DEFAULT_FRAME_RATE, LooseFiles, is_media, media_file, mentions_media, split_suffix
from .folder import Read, read_folder
from .formats import LAYOUTS, recognise
from .frame_folders import find_clips
from .kinds import with_kinds
from .labels import sort_media
from .listing import Listing
from .loose import read_file
from .masks import FOUND_LAYOUTS, with_masks
from .rows import CropFormat, Options, Rows, Split
from .shards import is_pattern, is_shard, match_shards, read_shards
from .unlisted import look_around
from .walk import PREPARED_LISTING, scan, walk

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
    spans: bool | None = None,
    crops: CropFormat | Literal[False] | None = None,
) -> Listing:
    """List the samples of a folder, a listing file, a media file, a shard or a pattern of shards.

    `root` is where a listing's relative paths start. `layout` and `caption_column` decide where detection
    cannot. `split` selects among the splits that the source declares, and is ignored if it declares none.
    `names_as_captions` gives a loose file without a sidecar its name as a caption. `masks` is a folder of
    loss masks, or False to ignore all masks. `frame_rate` is that of frame folders. Each place may be a
    URL, which `storage` reads. No media file is decoded.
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
        options = replace(options, frame_rate=frame_rate, spans=spans, crops=crops)
        with recorded_encodings() as encodings:
            listing, labelled = _read(path, options)
        listing = with_masks(with_kinds(_with_encodings(listing, encodings), frame_rate), labelled, options)
        if listing.is_remote:  # so that forked workers inherit the folders' listings, and do not each ask
            for row in range(min(len(listing), _ROWS_TO_FIND)):
                listing.file(row), listing.mask(row)
        return listing
    except OSError as error:
        raise UserError(f"{error.filename or path} cannot be read: {error.strerror}.") from error


def media_files(source: str | Location) -> list[MediaFile]:
    """A media file, the samples below a folder, or those that a listing or a plain list names.

    A folder that `cineloom prepare` wrote, or that has no media, stands for its listing.
    """
    storage = Storage()
    path = storage.locate(source)
    if path.is_file() and is_media(path.name):
        return [media_file(storage, str(path))]
    if path.is_file() and path.suffix.lower() in (".txt", ".list", ".lst"):
        names = [line.strip() for line in read_text(path).split("\n") if line.strip()]
        if names and all(is_media(name) and not mentions_media(split_suffix(name)[0]) for name in names):
            loose = LooseFiles(storage, str(path.parent), search=True)
            return [loose.find(name.replace("\\", "/"), row) for row, name in enumerate(names)]
    if path.is_dir() and (files := _loose_files(path, storage)):
        return files
    try:
        listing = read_listing(path, storage=storage)
    except UserError as error:
        if path.is_dir() and not scan(path).is_prepared:
            raise UserError(f"{path} has no pictures or videos, nor a listing of them. {error}") from None
        raise
    return [listing.file(row) for row in range(len(listing))]


def _loose_files(path: Location, storage: Storage) -> list[MediaFile]:
    if (top := scan(path)).is_prepared:
        return []
    folders = list(walk(top, []))
    clips = find_clips(folders, Rows(Options(storage=storage), path))
    files = []
    for folder in folders:
        if folder.prefix in clips:
            place = folder.path if folder.path.name == folder.name else folder.path.resolve()
            files.append(media_file(storage, str(place))._replace(frame_rate=DEFAULT_FRAME_RATE))
        else:
            files += (media_file(storage, str(folder.path / name)) for name in sort_media(folder.files)[0])
    return files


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
