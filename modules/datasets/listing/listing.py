"""The samples of one source, and the flat buffers that hold them."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ....utils.errors import Unreadable
from ....utils.media.types import Box, Excerpt, MediaFile
from ....utils.storage.paths import Location
from .crops import BOX_FIELDS
from .extras import Extras
from .files import LooseFiles, MaskFiles, ShardFiles


@dataclass(eq=False)
class Listing:
    """One row for each media file, each span and crop of one, or each pair of them, with its captions.

    Rows live in a few flat buffers, which forked workers read without copying a page.
    """

    layout: str
    path: Location
    names: pa.Array = field(repr=False)
    """Each row's path as listed, with forward slashes: `large_string` [rows]."""
    is_image: NDArray[np.bool_] = field(repr=False)
    """By suffix, unless the layout's reader knows better: [rows]."""
    sizes: NDArray[np.int32] | None = field(repr=False)
    """The file's width and height where the listing gives them, else 0: [rows, 2]."""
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
    warnings: list[str] = field(default_factory=list)
    """What the user gave and training does not use, or may misread."""
    differences: list[str] = field(default_factory=list)
    """How these rows differ from those that the first release made of the same source."""
    extras: Extras = field(default_factory=dict, repr=False)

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
        file, excerpt = self._files.find(self.name(row), row), self.excerpt(row)
        return file if excerpt is None else file._replace(excerpt=excerpt)

    @property
    def has_pairs(self) -> bool:
        return "rejected" in self.extras

    def rejected(self, row: int) -> MediaFile | None:
        """As `file`, for the clip to which the row's own is preferred. It has the same span and crop."""
        if not (self.has_pairs and (name := self.extras["rejected"][row].as_py())):
            return None
        return self._files.find(name, row)._replace(excerpt=self.excerpt(row))

    def files(self, row: int) -> list[MediaFile]:
        """`file`, and the `rejected` one if there is that."""
        return [file for file in (self.file(row), self.rejected(row)) if file is not None]

    def excerpt(self, row: int) -> Excerpt | None:
        """The part of its file that the row is, unless that is all of it."""
        if not self.has_excerpts:
            return None
        own = {key: values[row].as_py() for key, values in self.extras.items()}
        box = None if own.get("x") is None else Box(*(own[key] for key in BOX_FIELDS))
        if box is None and own.get("start") is None:
            return None
        return Excerpt(
            own.get("start") or 0.0, own.get("end"), box, "frames" if own.get("in_frames") else "seconds"
        )

    @property
    def has_excerpts(self) -> bool:
        return "start" in self.extras or "x" in self.extras

    def shapes(self, rows: NDArray[np.integer]) -> NDArray[np.int32]:
        """The width and height of these rows' pictures, after any crop, or 0 if unlisted: [rows, 2]."""
        shapes = np.zeros((len(rows), 2), np.int32) if self.sizes is None else self.sizes[rows]
        if "x" not in self.extras:
            return shapes
        cropped = np.stack([self.extras[key].take(rows).fill_null(0) for key in ("width", "height")], axis=1)
        return np.where(cropped > 0, cropped, shapes)

    @property
    def shares_files(self) -> bool:
        """Whether several rows may name one file."""
        return self.has_excerpts or self.has_pairs

    def count_files(self) -> int:
        return int(pc.count_distinct(self.names).as_py()) if self.shares_files else len(self)

    def mask(self, row: int) -> MediaFile | None:
        """As `file`, for the loss mask of the row's whole file, if it has one."""
        return None if self.masks is None else self.masks.find(row)

    def fault(self, row: int) -> Unreadable | None:
        """Why the row cannot be used, whatever its file holds."""
        if "fault" not in self.extras or (fault := self.extras["fault"][row].as_py()) is None:
            return None
        return Unreadable(*fault.split(": ", 1))

    @property
    def repeats(self) -> NDArray[np.int32] | None:
        """How often training draws each row in one pass, unless that is once for all: [rows]."""
        return np.asarray(self.extras["repeats"].fill_null(1)) if "repeats" in self.extras else None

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
            extras={key: values.filter(keep) for key, values in self.extras.items()},
        )

    def fingerprint(self) -> str:
        """A hash of the names and captions, in order, and of whatever else decides the samples."""
        digest = hashlib.sha256(len(self).to_bytes(8, "little"))
        digest.update(np.asarray(self._captions.offsets, "<i8").data)
        rejected = [self.extras["rejected"].fill_null("")] if self.has_pairs else []
        for texts in (self.names, self._captions.values, *rejected):
            digest.update(text_lengths(texts).astype("<i4", copy=False).data)
            digest.update(_text_bytes(texts))
        for key, values in self.extras.items():
            # A faulty row keeps its place.
            if key not in ("fault", "rejected") and values.null_count < len(values):
                digest.update(key.encode())
                digest.update(np.asarray(values.cast(pa.float64()).fill_null(-1), "<f8").data)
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
