"""Finding the file that a row names."""

# ruff: noqa: PTH117, PTH122 (unlike pathlib, os.path takes any name without raising)

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ....utils.media.types import IMAGE_SUFFIXES, VIDEO_SUFFIXES, MediaFile
from ....utils.storage.paths import Storage
from ....utils.storage.urls import check_url, is_url, without_secrets

MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES
DEFAULT_FRAME_RATE = 16.0
_COMMON_VIDEO_SUFFIXES = (".mp4", ".webm", ".mkv", ".avi", ".mov", ".gif")
#: The URLs in a listing that are read. A scraped one must not send a run to whatever host it names.
STORE_URL = r"^(?:s3a?|gs|gcs|az|abfss?|adl|oss|memory)://"
_STORE_URL = re.compile(STORE_URL)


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


def has_store_urls(names: pa.Array) -> bool:
    """Refuses the names if one of those holds credentials, or needs a library that is not installed."""
    urls = names.filter(pc.match_substring_regex(names, STORE_URL))
    buckets = pc.unique(pc.replace_substring_regex(urls, r"^([^/]*//[^/:]*)/[^?]*$", r"\1"))
    for url in buckets.to_pylist():  # each bucket, and each URL that might hold a secret
        check_url(url, "A row's file")
    return len(urls) > 0


def printable(name: str) -> str:
    """A name from a disk or a tar, with bytes that are not UTF-8 written as %XX."""
    if name.isascii():
        return name
    return "".join(f"%{ord(char) - 0xDC00:02X}" if "\udc80" <= char <= "\udcff" else char for char in name)


def media_file(
    storage: Storage, path: str, offset: int = 0, size: int | None = None, member: str | None = None
) -> MediaFile:
    return MediaFile(path, offset, size, member, storage.objects if is_url(path) else None)


@dataclass
class LooseFiles:
    """Files under `root`; with `search`, also under its `videos/` or `images/`."""

    storage: Storage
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
    names_urls: bool = False
    """Some of the names are URLs in object storage."""
    frame_folders: set[str] = field(default_factory=set)
    """The names that are known to be folders of frames. A name without a media suffix may be one too."""
    frame_rate: float | None = None

    @property
    def is_remote(self) -> bool:
        return self.names_urls or any(map(is_url, (self.root, *self.further)))

    def find(self, name: str, row: int) -> MediaFile:
        file = media_file(self.storage, self.exact.get(name) or self._path(name))
        if name in self.frame_folders or (not is_media(file.path) and self.storage.is_dir(file.path)):
            return file._replace(frame_rate=self.frame_rate or DEFAULT_FRAME_RATE)
        return file

    def _path(self, name: str) -> str:
        storage, root, inner = self.storage, self.root, name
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
        elif _STORE_URL.match(name):
            protocol, _, rest = name.partition("://")
            bucket, _, key = rest.partition("/")
            folders, name = [f"{protocol}://{bucket}"], key.lstrip("/")
            stem, suffix = split_suffix(name)
        names = [name]
        if self.guessed_suffix or suffix not in MEDIA_SUFFIXES:
            stem = stem if suffix in MEDIA_SUFFIXES else name
            names += [stem + other for other in _COMMON_VIDEO_SUFFIXES if other != suffix]
        for candidate in names:
            for folder in folders:
                if path := _find_file(storage, folder, candidate):
                    return path
        for folder in folders if suffix not in MEDIA_SUFFIXES else ():
            if path := _find_folder(storage, folder, name.rstrip("/")):
                return path
        if len(folders) > 1 and "/" not in name and storage.is_dir(folders[1]):
            return storage.join(folders[1], name)
        return storage.join(folders[0], without_secrets(name) if is_url(name) else name)  # reports name it


@dataclass
class ShardFiles:
    """Members of tar files. `spans` is [rows, 3]: an index into the shards, an offset and a size."""

    storage: Storage
    paths: list[str]
    names: list[str]
    spans: NDArray[np.int64]

    @property
    def is_remote(self) -> bool:
        return any(map(is_url, self.paths))

    def find(self, name: str, row: int) -> MediaFile:
        shard, offset, size = self.spans[row].tolist()
        return media_file(self.storage, self.paths[shard], offset, size, name[len(self.names[shard]) + 1 :])

    def only(self, keep: NDArray[np.bool_]) -> "ShardFiles":
        return ShardFiles(self.storage, self.paths, self.names, self.spans[keep])


@dataclass
class MaskFiles:
    """Each row's loss mask. `names` is `large_string` [rows], and empty for a row that has none."""

    names: pa.Array
    loose: LooseFiles
    members: ShardFiles | None = None
    """Those that lie in tars. The other rows have a shard of -1."""

    @property
    def is_remote(self) -> bool:
        return self.loose.is_remote

    def find(self, row: int) -> MediaFile | None:
        if not (name := self.names[row].as_py()):
            return None
        if self.members is not None and self.members.spans[row, 0] >= 0:
            return self.members.find(name, row)
        return self.loose.find(name, row)

    def only(self, keep: NDArray[np.bool_]) -> "MaskFiles":
        return MaskFiles(self.names.filter(keep), self.loose, self.members and self.members.only(keep))


def _find_file(storage: Storage, folder: str, name: str) -> str | None:
    """`name` under `folder`, whatever the case of its suffix and the composition of its accents."""
    if storage.is_file(path := storage.join(folder, name)):
        return path
    parent, base = os.path.split(name)
    if not (found := _find_folder(storage, folder, parent)):
        return None
    stem, suffix = os.path.splitext(base)
    endings = dict.fromkeys((suffix, suffix.lower(), suffix.upper(), suffix.title()))
    paths = (storage.join(found, spelling + ending) for ending in endings for spelling in _spellings(stem))
    return next(filter(storage.is_file, paths), None)


def _find_folder(storage: Storage, folder: str, name: str) -> str | None:
    if storage.is_dir(path := storage.join(folder, name)):
        return path
    if name.isascii():
        return None
    # Each level may have been made on another system.
    path = folder or "/"
    for part in filter(None, name.split("/")):
        options = (storage.join(path, spelling) for spelling in _spellings(part))
        if not (path := next(filter(storage.is_dir, options), "")):
            return None
    return path


def _spellings(text: str) -> Iterable[str]:
    return dict.fromkeys((text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)))
