"""Windows of running text, for a character language model."""

import copy
import hashlib
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from ...utils.errors import UserError
from ...utils.interfaces.data import Bucket, Dataset
from ...utils.registry import DATASETS
from ...utils.storage.paths import Location, Storage, in_order, read_each
from ...utils.text import read_text
from .video.sources import plain_paths, validation_share


@DATASETS.register_class()
class TextDataset(Dataset):
    """Text files, or folders of `.txt` files. Without `data.val_path`, the end of the text is held out.

    Args:
        length: the UTF-8 bytes of one sample. In training, each starts at a random place in its row.
    """

    def __init__(self, data: Any, length: PositiveInt = 256, world: Any = None) -> None:
        if data.path is None:
            raise UserError("data.path: is not set. Give a text file, or a folder of them")
        self._data, self._length, self._shifted = data, length, True
        self._storage = Storage.of(data, world)
        self._text, self._validation = _read(data.path, "data.path", self._storage), b""
        if not data.val_path and (share := validation_share(data.val_fraction, len(self))):
            end = length * (len(self) - max(1, round(share * len(self))))
            self._text, self._validation = self._text[:end], self._text[end:]

    def __len__(self) -> int:
        return -(-len(self._text) // self._length)

    def name(self, row: int) -> str:
        return f"the text from byte {row * self._length:,}"

    def fingerprint(self) -> str:
        return f"{self._length} {hashlib.sha256(self._text).hexdigest()}"

    def describe(self) -> str:
        return f"{len(self._text):,} bytes of training text, with {len(set(self._text))} distinct values"

    def held_out(self, split: Literal["val", "test"]) -> "TextDataset | None":
        other, paths = copy.copy(self), self._data[f"{split}_path"]
        kept = self._validation * (split == "val")
        other._text = _read(paths, f"data.{split}_path", self._storage) if paths else kept
        other._shifted = False
        return other if other._text else None

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> bytes:
        start = row * self._length
        if self._shifted:
            start = min(start + int(rng.integers(self._length)), max(0, len(self._text) - self._length))
        return self._text[start : start + self._length]

    def collate(self, samples: list[bytes]) -> list[bytes]:
        return samples


def _read(paths: Any, key: str, storage: Storage) -> bytes:
    try:
        sources = plain_paths(paths, storage)
        text = "\n".join(text for path in sources for text in read_each(path, read_text, _files(path)))
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    if not text.strip():
        raise UserError(f"{key}: there is no text in {', '.join(map(str, sources))}")
    return text.encode()


def _files(path: Location) -> list[Location]:
    if not path.is_dir():
        return [path]
    return in_order(
        file for file in path.glob("**/[!.]*") if file.suffix.lower() == ".txt" and file.is_file()
    )
