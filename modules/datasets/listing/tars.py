"""What a tar holds, from one pass over its headers."""

import json
import re
import tarfile
from typing import BinaryIO, NamedTuple

from ....utils.errors import UserError
from ....utils.storage.paths import Location, ObjectPath
from .files import printable, split_suffix
from .sidecars import SIDECAR_SUFFIXES

_COMPRESSED_STARTS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_SMALL_BYTES = 1 << 14
_KEPT_AS = "contents 1"  # raise the number when the same tar would give other `Contents`

Members = dict[str, tuple[int, int]]
"""The offset and size of each file in a tar."""


class Contents(NamedTuple):
    members: Members
    texts: dict[int, bytes]
    """The small members that may be sidecars, by offset. Going back for each would cost a store a request."""
    skipped: int
    """Links and sparse files."""


def read_contents(shard: Location) -> Contents:
    """Those of an object are kept among the downloads, so a machine passes over it once."""
    try:
        if isinstance(shard, ObjectPath):
            return _loads(shard.objects.extract(shard.url, _KEPT_AS, lambda file: _dumps(_scan(file, shard))))
        with shard.open("rb") as file:
            return _scan(file, shard)
    except OSError as error:
        raise UserError(f"{shard} cannot be read: {error.strerror}.") from error


def _scan(file: BinaryIO, shard: Location) -> Contents:
    start = file.read(tarfile.BLOCKSIZE)
    if start.startswith(_COMPRESSED_STARTS) and b"ustar" not in start:
        raise UserError(
            f"{shard} is compressed, so its members cannot be read in place. Unpack it to a .tar."
        )
    file.seek(0)
    members: Members = {}
    texts: dict[int, bytes] = {}
    skipped = 0
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            for member in tar:
                name = _member_name(member.name)
                if member.isreg() and not member.issparse():
                    members[name] = (member.offset_data, member.size)
                    if 0 <= member.size <= _SMALL_BYTES and split_suffix(name)[1] in SIDECAR_SUFFIXES:
                        file.seek(member.offset_data)
                        texts[member.offset_data] = file.read(member.size)
                elif member.islnk() and _member_name(member.linkname) in members:
                    members[name] = members[_member_name(member.linkname)]
                elif not member.isdir():
                    skipped += 1
            # The library also stops in silence at a damaged header, so look for the closing block.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("its end is missing")
    except UserError:  # the store's refusal, which is a `ValueError` too
        raise
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise UserError(
            f"{shard} is cut off or is not a tar file ({error}). Replace or remove it."
        ) from error
    return Contents(members, texts, skipped)


def _member_name(name: str) -> str:
    return printable(re.sub(r"^(\.?/)+", "", name.replace("\\", "/")))


def _dumps(contents: Contents) -> bytes:
    texts = [(offset, data.decode("latin-1")) for offset, data in contents.texts.items()]
    return json.dumps([contents.members, texts, contents.skipped]).encode()


def _loads(data: bytes) -> Contents:
    members, texts, skipped = json.loads(data)
    return Contents(
        {name: (offset, size) for name, (offset, size) in members.items()},
        {offset: text.encode("latin-1") for offset, text in texts},
        skipped,
    )
