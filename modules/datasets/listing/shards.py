"""WebDataset: tar shards, indexed so that each member is read in place."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ....utils.errors import UserError
from ....utils.media.types import VIDEO_SUFFIXES
from ....utils.storage.paths import Location, Storage, read_each, relative
from ....utils.text import decode_text
from .files import ShardFiles, is_media, media_file, printable, split_suffix
from .rows import Rows
from .sidecars import Sidecars, captions_in, is_hidden, order
from .tars import Contents, Members, read_contents

COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_MAX_SIDECAR_BYTES = 1 << 26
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


def read_shards(shards: list[Location], folder: Location, rows: Rows) -> None:
    """Add the samples of each shard, named by its path from `folder`."""
    labels = [printable(relative(shard, folder)) for shard in shards]
    read = enumerate(read_each(folder, read_contents, shards))
    spans = [_add_shard(shards[index], contents, index, labels[index], rows) for index, contents in read]
    paths = [str(shard.absolute()) for shard in shards]
    rows.shards = ShardFiles(rows.options.storage, paths, labels, np.concatenate(spans))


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


def _add_shard(shard: Location, contents: Contents, index: int, label: str, rows: Rows) -> NDArray[np.int64]:
    members = {
        name: span
        for name, span in contents.members.items()
        if not any(is_hidden(part) and part != ".." for part in name.split("/"))
    }
    rows.count("Links and sparse files skipped in shards", contents.skipped)
    sidecars, media = Sidecars(members, rows.options), _media(members, rows)
    rows.add_found(
        (f"{shard}/{name}", f"{label}/{name}", _captions(shard, contents, sidecars, name, rows))
        for name in media
    )
    rows.count("Shards without a media file", not media)
    return np.array([(index, *members[name]) for name in media], np.int64).reshape(-1, 3)


def _media(members: Members, rows: Rows) -> list[str]:
    """One media file for each stem, in the tar's order. An image beside a video is its thumbnail."""
    chosen: dict[str, str] = {}
    for name in filter(is_media, members):
        stem, suffix = split_suffix(name)
        rows.count("Media files skipped that share a sample with another", stem in chosen)
        if stem not in chosen or (
            suffix in VIDEO_SUFFIXES and split_suffix(chosen[stem])[1] not in VIDEO_SUFFIXES
        ):
            chosen[stem] = name
    return list(chosen.values())


def _captions(shard: Location, contents: Contents, sidecars: Sidecars, media: str, rows: Rows) -> list[str]:
    # WebDataset's own key ends at the first dot: `001.txt` belongs to `001.left.jpg`.
    names = sidecars.of(media) or sidecars.of(re.sub(r"\.[^/]*$", "", media) + ".")
    for name in names:
        offset, size = contents.members[name]
        if size > _MAX_SIDECAR_BYTES:
            raise UserError(f"{shard}/{name}: {size:,} bytes is too large for a caption file.")
        if (data := contents.texts.get(offset)) is None:
            with media_file(rows.options.storage, str(shard), offset, size, name).open() as file:
                data = file.read()
        text = decode_text(data, shard / name)
        if (captions := captions_in(f"{shard}/{name}", text, rows.options)) is not None:
            return captions
    rows.count("Samples without a caption in their shard")
    return []
