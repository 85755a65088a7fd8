"""From the path of one source to its listing."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from ....utils.errors import UserError, suggest
from ....utils.media.types import MediaFile
from ....utils.storage.paths import Location, Storage
from ....utils.text import read_text
from .files import LooseFiles, is_media, media_file, mentions_media, split_suffix
from .folder import read_folder
from .formats import LAYOUTS, recognise
from .listing import Listing
from .masks import with_masks
from .rows import CropFormat, Options, Rows, Split
from .shards import is_pattern, is_shard, match_shards, read_shards
from .sidecars import files_below, read_sidecars, scan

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
    loss masks, or False to ignore a mask column. Each place may be a URL, which `storage` reads. No media
    file is opened.
    """
    storage = storage or Storage()
    path = storage.locate(path)
    if layout is not None and layout not in LAYOUTS:
        raise UserError(f"Unknown layout '{layout}' for {path}. {suggest(layout, LAYOUTS)}")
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
        listing = with_masks(_read(path, options), folder, storage)
        if listing.is_remote:  # so that forked workers inherit the folders' listings, and do not each ask
            for row in range(min(len(listing), _ROWS_TO_FIND)):
                listing.file(row), listing.mask(row)
        return listing
    except OSError as error:
        raise UserError(f"{error.filename or path} cannot be read: {error.strerror}.") from error


def media_files(source: str | Location) -> list[MediaFile]:
    """A media file, every one below a folder, or those that a listing or a plain list names."""
    storage = Storage()
    path = storage.locate(source)
    if path.is_file() and is_media(path.name):
        return [media_file(storage, str(path))]
    if path.is_file() and path.suffix.lower() in (".txt", ".list", ".lst"):
        names = [line.strip() for line in read_text(path).split("\n") if line.strip()]
        if names and all(is_media(name) and not mentions_media(split_suffix(name)[0]) for name in names):
            loose = LooseFiles(storage, str(path.parent), search=True)
            return [loose.find(name.replace("\\", "/"), row) for row, name in enumerate(names)]
    if not path.is_dir():
        listing = read_listing(path, storage=storage)
        return [listing.file(row) for row in range(len(listing))]
    if files := [file for _, file in files_below(path, storage)]:
        return files
    raise UserError(f"{path} has no pictures or videos.")


def _read(path: Location, options: Options) -> Listing:
    if path.is_dir():
        return read_folder(path, options)
    if not path.exists() and not is_pattern(path):
        raise UserError(
            f"{path} does not exist." + ("" if path.is_absolute() else f" Looked in {Path.cwd()}.")
        )
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is neither a folder nor a plain file.")
    rows = Rows(options, path.parent)
    if not path.exists() or is_shard(path.name):
        layout = _only("webdataset", path, options)
        shards = [path.absolute()] if path.exists() else match_shards(path, options.storage)
        read_shards(shards, _common_folder(shards), rows)
    elif is_media(path.name):
        layout = _only("sidecars", path, options)
        read_sidecars([scan(path.parent)], rows, only=path.name)
    else:
        layout, fill = recognise(path, options)
        fill(rows)
    return rows.finish(layout, path)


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
