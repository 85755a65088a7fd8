"""WebDataset: tar shards, indexed so that each member is read in place."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ....utils.errors import UserError
from ....utils.media.types import VIDEO_SUFFIXES, MediaFile
from ....utils.storage.paths import Location, Storage, read_each, relative
from .files import ShardFiles, media_file, printable, split_suffix
from .labels import sort_media
from .leftovers import Leftovers
from .rows import Found, Rows
from .sidecars import MAX_SIDECAR_BYTES, CaptionTally, Content, Sidecars, contents, read_caption, too_large
from .tars import Contents, read_contents
from .walk import is_hidden, order

COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}")


def is_shard(name: str) -> bool:
    return name.lower().endswith((".tar", *COMPRESSED_SUFFIXES))


def is_pattern(path: Location) -> bool:
    return bool(re.search(r"[*?\[]", str(path)) or _BRACES.search(str(path)))


def match_shards(pattern: Location, storage: Storage) -> list[Location]:
    """The shards that a glob or a brace pattern such as `{000..009}.tar` names."""
    shards: list[Location] = []
    for text in _expand(str(pattern)):
        found = [text] if storage.is_file(text) else storage.glob(text)
        if not (found := sorted(filter(is_shard, found), key=order)):
            detail = "" if text == str(pattern) else f" ({text} is missing)"
            raise UserError(f"{pattern} does not exist, nor does it match a set of .tar shards{detail}.")
        shards += (storage.locate(name).absolute() for name in found)
    return list(dict.fromkeys(shards))


def read_shards(shards: list[Location], folder: Location, rows: Rows) -> list[MediaFile]:
    """Add the samples of each shard, named by its path from `folder`. Returns the masks among the members."""
    labels = [printable(relative(shard, folder)) for shard in shards]
    reader = _Reader(rows)
    read = enumerate(read_each(folder, read_contents, shards))
    spans = [reader.add(shards[index], held, index, labels[index]) for index, held in read]
    reader.tally.finish()
    reader.leftovers.report(rows)
    paths = [str(shard.absolute()) for shard in shards]
    rows.shards = ShardFiles(rows.options.storage, paths, labels, np.concatenate(spans))
    return reader.masks


def _expand(text: str) -> Iterator[str]:
    if not (match := _BRACES.search(text)):
        yield text
        return
    low, high, choices = match.groups()
    parts = choices.split(",") if choices else (f"{n:0{len(low)}}" for n in range(int(low), int(high) + 1))
    if not choices and int(low) > int(high):
        raise UserError(f"{text}: the range {match[0]} must count upwards.")
    for part in parts:
        yield from _expand(text[: match.start()] + part + text[match.end() :])


class _Reader:
    """Sorts the members of shards into samples, their parts, and the rest."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._storage = rows, rows.options.storage
        self.tally, self.leftovers = CaptionTally(rows), Leftovers()
        self.masks: list[MediaFile] = []

    def add(self, shard: Location, held: Contents, index: int, label: str) -> NDArray[np.int64]:
        """Returns each new row's place: [rows, 3]."""
        rows, members = self._rows, held.members
        names = [n for n in members if not any(is_hidden(part) and part != ".." for part in n.split("/"))]
        rows.count("Links and sparse files skipped in shards", held.skipped)
        sidecars, (media, masks) = Sidecars(names, rows.options), sort_media(names)
        samples = _samples(media, sidecars, rows)
        for name in (name for name in media if name not in samples):
            rows.warn("Media files skipped that share a sample with another", f"{label}/{name}")
        self.masks += (media_file(self._storage, str(shard.absolute()), *members[n], n) for n in masks)
        rows.add_found(self._entry(shard, held, name, found, label) for name, found in samples.items())
        rows.count("Shards without a media file", not samples)
        used = {*media, *masks}.union(*samples.values())
        self.leftovers.add((name for name in names if name not in used), f"{label}/")
        return np.array([(index, *members[name]) for name in samples], np.int64).reshape(-1, 3)

    def _entry(self, shard: Location, held: Contents, media: str, sidecars: list[str], label: str) -> Found:
        names = {shard / name: name for name in sidecars}

        def read(path: Location) -> Content:
            offset, size = held.members[names[path]]
            if (data := held.texts.get(offset)) is not None:
                return path, data
            if size > MAX_SIDECAR_BYTES:
                return path, too_large(path)
            with media_file(self._storage, str(shard), offset, size, names[path]).open() as file:
                return path, file.read()

        self.tally.add(caption := read_caption(contents(names, read), self._rows.options))
        self._rows.count("Samples without a caption in their shard", caption.captions is None)
        return Found(f"{shard}/{media}", f"{label}/{media}", caption.captions or [], fault=caption.fault)


def _samples(media: list[str], sidecars: Sidecars, rows: Rows) -> dict[str, list[str]]:
    """One media file for each stem, in the tar's order, with its sidecars.

    An image beside a video is its thumbnail. WebDataset's key ends at the first dot, so `001.txt` belongs to
    `001.left.jpg`, and `001.depth.png` to `001.jpg`. A caption file of its own makes `22.05.jpg` a sample.
    """
    chosen: dict[str, str] = {}
    for name in media:
        stem = split_suffix(name)[0]
        if stem not in chosen or _outranks(name, chosen[stem]):
            chosen[stem] = name
    samples = {}
    for stem, name in chosen.items():
        key, own = re.sub(r"\.[^/]*$", "", name), sidecars.of(name)
        if not own and key != stem and key in chosen and not _outranks(name, chosen[key]):
            rows.differs("a shard's member such as 001.depth.png is a part of 001")
        else:
            samples[name] = own or sidecars.of(name, key)
    return samples


def _outranks(name: str, other: str) -> bool:
    return split_suffix(name)[1] in VIDEO_SUFFIXES and split_suffix(other)[1] not in VIDEO_SUFFIXES
