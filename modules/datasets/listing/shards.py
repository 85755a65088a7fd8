"""WebDataset: tar shards, indexed so that each member is read in place."""

import glob
import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ....utils.errors import UserError
from ....utils.media.types import VIDEO_SUFFIXES
from ....utils.text import decode_text
from .files import ShardFiles, is_media, printable, split_suffix
from .rows import Rows
from .sidecars import Sidecars, captions_in, is_hidden, order

COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_COMPRESSED_STARTS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_MAX_SIDECAR_BYTES = 1 << 26
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}")

Members = dict[str, tuple[int, int]]
"""The offset and size of each file in a tar."""


def is_shard(name: str) -> bool:
    return name.lower().endswith((".tar", *COMPRESSED_SUFFIXES))


def is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?\[]", str(path)) or _BRACES.search(str(path)))


def match_shards(pattern: Path) -> list[Path]:
    """The shards that a glob or a brace pattern such as `{000..009}.tar` names."""
    shards: list[Path] = []
    for text in _expand(str(pattern)):
        found = [text] if os.path.isfile(text) else glob.glob(text, recursive=True)  # noqa: PTH113, PTH207
        if not (found := sorted(filter(is_shard, found), key=order)):
            detail = "" if text == str(pattern) else f" ({text} is missing)"
            raise UserError(f"{pattern} does not exist, nor does it match a set of .tar shards{detail}.")
        shards += (Path(name).absolute() for name in found)
    return list(dict.fromkeys(shards))


def read_shards(shards: list[Path], folder: Path, rows: Rows) -> None:
    """Add the samples of each shard, named by its path from `folder`."""
    labels = [printable(shard.relative_to(folder).as_posix()) for shard in shards]
    spans = [_read_shard(shard, index, labels[index], rows) for index, shard in enumerate(shards)]
    rows.shards = ShardFiles([str(shard.absolute()) for shard in shards], labels, np.concatenate(spans))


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


def _read_shard(shard: Path, index: int, label: str, rows: Rows) -> NDArray[np.int64]:
    try:
        with shard.open("rb") as file:
            members = _index(file, shard, rows)
            sidecars, media = Sidecars(members, rows.options), _media(members, rows)
            rows.add_found(
                (f"{shard}/{name}", f"{label}/{name}", _captions(file, shard, members, sidecars, name, rows))
                for name in media
            )
    except OSError as error:
        raise UserError(f"{shard} cannot be read: {error.strerror}.") from error
    rows.count("Shards without a media file", not media)
    return np.array([(index, *members[name]) for name in media], np.int64).reshape(-1, 3)


def _index(file: BinaryIO, shard: Path, rows: Rows) -> Members:
    start = file.read(tarfile.BLOCKSIZE)
    if start.startswith(_COMPRESSED_STARTS) and b"ustar" not in start:
        raise UserError(
            f"{shard} is compressed, so its members cannot be read in place. Unpack it to a .tar."
        )
    file.seek(0)
    members: Members = {}
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            for member in tar:
                name = _member_name(member.name)
                if member.isreg() and not member.issparse():
                    members[name] = (member.offset_data, member.size)
                elif member.islnk() and _member_name(member.linkname) in members:
                    members[name] = members[_member_name(member.linkname)]
                elif not member.isdir():
                    rows.count("Links and sparse files skipped in shards")
            # The library also stops in silence at a damaged header, so look for the closing block.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("its end is missing")
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise UserError(
            f"{shard} is cut off or is not a tar file ({error}). Replace or remove it."
        ) from error
    visible = (
        name for name in members if not any(is_hidden(part) and part != ".." for part in name.split("/"))
    )
    return {name: members[name] for name in visible}


def _member_name(name: str) -> str:
    return printable(re.sub(r"^(\.?/)+", "", name.replace("\\", "/")))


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


def _captions(
    file: BinaryIO, shard: Path, members: Members, sidecars: Sidecars, media: str, rows: Rows
) -> list[str]:
    # WebDataset's own key ends at the first dot: `001.txt` belongs to `001.left.jpg`.
    names = sidecars.of(media) or sidecars.of(re.sub(r"\.[^/]*$", "", media) + ".")
    for name in names:
        offset, size = members[name]
        if size > _MAX_SIDECAR_BYTES:
            raise UserError(f"{shard}/{name}: {size:,} bytes is too large for a caption file.")
        file.seek(offset)
        text = decode_text(file.read(size), shard / name)
        if (captions := captions_in(f"{shard}/{name}", text, rows.options)) is not None:
            return captions
    rows.count("Samples without a caption in their shard")
    return []
