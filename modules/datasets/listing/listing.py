"""The samples of one source, and the flat buffers that hold them."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ....utils.media.types import MediaFile
from ....utils.storage.paths import Location
from .files import LooseFiles, MaskFiles, ShardFiles


@dataclass(eq=False)
class Listing:
    """One row for each media file, with its captions.

    Rows live in a few flat buffers, which forked workers read without copying a page.
    """

    layout: str
    path: Location
    names: pa.Array = field(repr=False)
    """Each row's path as listed, with forward slashes: `large_string` [rows]."""
    is_image: NDArray[np.bool_] = field(repr=False)
    """By suffix: [rows]."""
    sizes: NDArray[np.int32] | None = field(repr=False)
    """Width and height where the listing gives them, else 0: [rows, 2]."""
    partial: bool
    """Whether rows without a file are normal for this layout."""
    splits: frozenset[str]
    """The splits that the source declares, whichever one was read."""
    notes: list[str]
    """What is worth a line in the log."""
    _captions: pa.Array = field(repr=False)
    _files: LooseFiles | ShardFiles = field(repr=False)
    masks: MaskFiles | None = field(default=None, repr=False)
    stray_masks: list[str] = field(default_factory=list, repr=False)
    """The paths of the masks that belong to none of these rows."""

    def __len__(self) -> int:
        return len(self.names)

    @property
    def is_remote(self) -> bool:
        """Whether any of its files or masks may lie in object storage."""
        return self._files.is_remote or (self.masks is not None and self.masks.is_remote)

    def name(self, row: int) -> str:
        return str(self.names[row].as_py())

    def captions(self, row: int) -> list[str]:
        """The row's captions, stripped and without blank ones."""
        return list(self._captions[row].as_py())

    def file(self, row: int) -> MediaFile:
        """The row's file, looked for now. If there is none, the most likely path."""
        return self._files.find(self.name(row), row)

    def mask(self, row: int) -> MediaFile | None:
        """As `file`, for the row's loss mask if it has one."""
        return None if self.masks is None else self.masks.find(row)

    def only(self, keep: NDArray[np.bool_]) -> "Listing":
        """The rows at which `keep` is true."""
        if keep.all():
            return self
        return replace(
            self,
            names=self.names.filter(keep),
            is_image=self.is_image[keep],
            sizes=None if self.sizes is None else self.sizes[keep],
            _captions=self._captions.filter(keep),
            _files=self._files.only(keep) if isinstance(self._files, ShardFiles) else self._files,
            masks=self.masks and self.masks.only(keep),
        )

    def fingerprint(self) -> str:
        """A hash of the names and captions, in order."""
        digest = hashlib.sha256(len(self).to_bytes(8, "little"))
        digest.update(np.asarray(self._captions.offsets, "<i8").data)
        for texts in (self.names, self._captions.values):
            digest.update(text_lengths(texts).astype("<i4", copy=False).data)
            digest.update(_text_bytes(texts))
        return digest.hexdigest()


class TextColumn:
    """Strings appended to one growing buffer. Joining Arrow chunks at the end would hold them twice."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._lengths = [np.zeros(0, np.int32)]

    def extend(self, texts: pa.Array) -> None:
        self._data += _text_bytes(texts)
        self._lengths.append(text_lengths(texts))

    def finish(self) -> pa.Array:
        """Hand the buffer over to a `large_string` array, and start empty again."""
        offsets = offsets_of(np.concatenate(self._lengths))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self._data)]
        self._data, self._lengths = bytearray(), [np.zeros(0, np.int32)]
        return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def offsets_of(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """Where consecutive items of these lengths start, and where the last ends: [items + 1]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def text_lengths(texts: pa.Array) -> NDArray[np.int32]:
    """The length of each string in bytes."""
    return np.asarray(pc.binary_length(texts), np.int32)


def _text_bytes(texts: pa.Array) -> memoryview:
    """The strings end to end, without a copy."""
    if len(texts) == 0:
        return memoryview(b"")
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64 if pa.types.is_large_string(texts.type) else np.int32)
    return memoryview(data or b"")[bounds[texts.offset] : bounds[texts.offset + len(texts)]]
