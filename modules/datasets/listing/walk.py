"""Going through a tree of folders in a fixed order."""

import unicodedata
from collections.abc import Iterator
from itertools import filterfalse
from typing import NamedTuple

from ....utils.errors import UserError
from ....utils.media.types import MediaFile
from ....utils.storage.paths import Location, Storage, expect_walk, list_folder, relative
from .files import is_media, media_file, printable

PREPARED_LISTING = "metadata.jsonl"


class Folder(NamedTuple):
    path: Location
    prefix: str
    """Its path from the top of the walk: empty, or ending in a slash."""
    files: list[str]
    folders: list[str]
    is_prepared: bool = False
    """Whether `cineloom prepare` wrote it."""

    @property
    def name(self) -> str:
        """As the walk reached it. The top may have been given as `.` or `..`."""
        return (self.path if self.path.name not in ("", "..") else self.path.resolve()).name

    @property
    def is_run(self) -> bool:
        return "config.yaml" in self.files and ("metrics.jsonl" in self.files or "log.txt" in self.files)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def order(name: str) -> tuple[str, str]:
    """A sort key that does not depend on how a file system composes accents."""
    return unicodedata.normalize("NFC", name), name


def scan(path: Location, prefix: str = "") -> Folder:
    """What one folder holds, sorted and without hidden entries."""
    try:
        found = list_folder(path)
    except OSError as error:
        raise UserError(f"The folder {path} cannot be read: {error.strerror}.") from error
    files, folders = (sorted(filterfalse(is_hidden, names), key=order) for names in found)
    is_prepared = ".prepare" in found[1] or (PREPARED_LISTING in files and "dropped.jsonl" in files)
    return Folder(path, prefix, files, folders, is_prepared)


def walk(top: Folder, skipped: list[Folder], avoid: Location | None = None) -> Iterator[Folder]:
    """`top` and each folder below it, once however many links lead there, but for `avoid`.

    Run folders and prepared folders are not entered, and are added to `skipped`.
    """
    expect_walk(top.path)
    real_top = top.path.resolve()
    seen, pending = {real_top, (avoid or real_top).resolve()}, [top]
    while pending:
        folder = pending.pop()
        yield folder
        below: list[Folder] = []
        for name in folder.folders:
            path = folder.path / name
            real = path.resolve()
            # A link within the tree adds nothing, and a link to above it would add the neighbours.
            if real in seen or real in real_top.parents:
                continue
            inside = path.is_symlink() and real_top in real.parents
            if inside and not any(map(is_hidden, relative(real, real_top).split("/"))):
                continue
            seen.add(real)
            child = scan(path, f"{folder.prefix}{name}/")
            (skipped if child.is_run or child.is_prepared else below).append(child)
        pending += reversed(below)


def files_below(folder: Location, storage: Storage) -> Iterator[tuple[str, MediaFile]]:
    """Every media file of a walk, after its name from `folder`."""
    for inner in walk(scan(folder), []):
        for name in filter(is_media, inner.files):
            yield printable(inner.prefix + name), media_file(storage, str(inner.path / name))
