"""The pictures and videos that `predict` is given."""

import logging

from ....utils.errors import UserError
from ....utils.media.types import MediaFile
from ....utils.storage.paths import Location, Storage
from ....utils.text import read_text
from ..listing import read_listing
from ..listing.files import DEFAULT_FRAME_RATE, LooseFiles, is_media, media_file, mentions_media, split_suffix
from ..listing.frame_folders import find_clips
from ..listing.labels import sort_media
from ..listing.rows import Options, Rows
from ..listing.walk import scan, walk
from .precut import is_cut_already

log = logging.getLogger(__name__)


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
    if is_cut_already(listing):
        log.warning("%s: the files are cut already, and are taken whole", path)
        listing = read_listing(path, storage=storage, spans=False)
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
