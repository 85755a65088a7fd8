"""Finding the file that a row names."""

# ruff: noqa: PTH112, PTH113, PTH117, PTH118, PTH122 (unlike pathlib, os.path takes any name without raising)

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ....utils.media.types import IMAGE_SUFFIXES, VIDEO_SUFFIXES, MediaFile

MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES
_COMMON_VIDEO_SUFFIXES = (".mp4", ".webm", ".mkv", ".avi", ".mov", ".gif")


def split_suffix(name: str) -> tuple[str, str]:
    """A name's stem, with its folders, and its suffix in lower case."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, f".{suffix.lower()}") if dot and "/" not in suffix else (name, "")


def is_media(name: str) -> bool:
    return split_suffix(name)[1] in MEDIA_SUFFIXES


def suffix_pattern(suffixes: Iterable[str]) -> str:
    """A regular expression for any of these suffixes, in either case."""
    return rf"\.(?i:{'|'.join(sorted(suffix[1:] for suffix in suffixes))})"


def mentions_media(text: str) -> bool:
    return bool(re.search(suffix_pattern(MEDIA_SUFFIXES) + r"\b", text))


def printable(name: str) -> str:
    """A name from a disk or a tar, with bytes that are not UTF-8 written as %XX."""
    if name.isascii():
        return name
    return "".join(f"%{ord(char) - 0xDC00:02X}" if "\udc80" <= char <= "\udcff" else char for char in name)


@dataclass
class LooseFiles:
    """Files under `root`; with `search`, also under its `videos/` or `images/`."""

    root: str
    search: bool
    guessed_suffix: bool = False
    """The listing gave ids, so a video of another container counts too."""
    exact: dict[str, str] = field(default_factory=dict)
    """The real paths of the rare files whose names cannot be listed as they are."""
    listing_folders: set[str] = field(default_factory=set)
    """Sub-folders with listings of their own, and so with their own `videos/` or `images/`."""
    further: list[str] = field(default_factory=list)
    """Folders in which the layout's publishers keep the files."""

    def find(self, name: str, row: int) -> MediaFile:
        if name in self.exact:
            return MediaFile(self.exact[name])
        root, inner = self.root, name
        while self.listing_folders and (inner := inner.rpartition("/")[0]):
            if inner in self.listing_folders:
                root, name = f"{root}/{inner}", name[len(inner) + 1 :]
                break
        stem, suffix = split_suffix(name)
        kinds = ["images", "videos"] if suffix in IMAGE_SUFFIXES else ["videos", "images"]
        kinds.append(kinds[0].title())
        folders = [root, *(f"{root}/{kind}" for kind in kinds if self.search), *self.further]
        if os.path.isabs(name):
            folders = [""]
        names = [name]
        if self.guessed_suffix or suffix not in MEDIA_SUFFIXES:
            stem = stem if suffix in MEDIA_SUFFIXES else name
            names += [stem + other for other in _COMMON_VIDEO_SUFFIXES if other != suffix]
        for candidate in names:
            for folder in folders:
                if path := _find_file(folder, candidate):
                    return MediaFile(path)
        if len(folders) > 1 and "/" not in name and os.path.isdir(folders[1]):
            return MediaFile(os.path.join(folders[1], name))
        return MediaFile(os.path.join(folders[0], name))


@dataclass
class ShardFiles:
    """Members of tar files. `spans` is [rows, 3]: an index into the shards, an offset and a size."""

    paths: list[str]
    names: list[str]
    spans: NDArray[np.int64]

    def find(self, name: str, row: int) -> MediaFile:
        shard, offset, size = self.spans[row].tolist()
        return MediaFile(self.paths[shard], offset, size, name[len(self.names[shard]) + 1 :])

    def only(self, keep: NDArray[np.bool_]) -> "ShardFiles":
        return ShardFiles(self.paths, self.names, self.spans[keep])


@dataclass
class MaskFiles:
    """Each row's loss mask. `names` is `large_string` [rows], and empty for a row that has none."""

    names: pa.Array
    loose: LooseFiles
    members: ShardFiles | None = None
    """Those that lie in tars. The other rows have a shard of -1."""

    def find(self, row: int) -> MediaFile | None:
        if not (name := self.names[row].as_py()):
            return None
        if self.members is not None and self.members.spans[row, 0] >= 0:
            return self.members.find(name, row)
        return self.loose.find(name, row)

    def only(self, keep: NDArray[np.bool_]) -> "MaskFiles":
        return MaskFiles(self.names.filter(keep), self.loose, self.members and self.members.only(keep))


def _find_file(folder: str, name: str) -> str | None:
    """`name` under `folder`, whatever the case of its suffix and the composition of its accents."""
    if os.path.isfile(path := os.path.join(folder, name)):
        return path
    parent, base = os.path.split(name)
    if not (found := _find_folder(folder, parent)):
        return None
    stem, suffix = os.path.splitext(base)
    endings = dict.fromkeys((suffix, suffix.lower(), suffix.upper(), suffix.title()))
    paths = (os.path.join(found, spelling + ending) for ending in endings for spelling in _spellings(stem))
    return next(filter(os.path.isfile, paths), None)


def _find_folder(folder: str, name: str) -> str | None:
    if os.path.isdir(path := os.path.join(folder, name)):
        return path
    if name.isascii():
        return None
    # Each level may have been made on another system.
    path = folder or "/"
    for part in filter(None, name.split("/")):
        options = (os.path.join(path, spelling) for spelling in _spellings(part))
        if not (path := next(filter(os.path.isdir, options), "")):
            return None
    return path


def _spellings(text: str) -> Iterable[str]:
    return dict.fromkeys((text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)))
