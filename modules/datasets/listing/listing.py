"""The samples of one source."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ....utils.media.types import MediaFile
from .arrays import text_bytes, text_lengths
from .files import Files


@dataclass(eq=False)
class Listing:
    """One row for each media file, with its captions.

    Rows live in a few flat buffers, which forked workers read without copying a page.
    """

    layout: str
    path: Path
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
    _files: Files = field(repr=False)

    def __len__(self) -> int:
        return len(self.names)

    def name(self, row: int) -> str:
        return str(self.names[row].as_py())

    def captions(self, row: int) -> list[str]:
        """The row's captions, stripped and without blank ones."""
        return list(self._captions[row].as_py())

    def file(self, row: int) -> MediaFile:
        """The row's file, looked for now. If there is none, the most likely path."""
        return self._files.find(self.name(row), row)

    def fingerprint(self) -> str:
        """A hash of the names and captions, in order."""
        digest = hashlib.sha256(len(self).to_bytes(8, "little"))
        digest.update(np.asarray(self._captions.offsets, "<i8").data)
        for texts in (self.names, self._captions.values):
            digest.update(text_lengths(texts).astype("<i4", copy=False).data)
            digest.update(text_bytes(texts))
        return digest.hexdigest()
