"""What the cache holds, under which keys: posteriors frame by frame, embeddings, and facts on files."""

import json
import struct
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import safetensors.torch
import torch
from cachetools import LRUCache
from torch import Tensor

from ...utils.interfaces.components import TextEmbedding
from ...utils.interfaces.data import Bucket
from ...utils.media.types import Crop, MediaInfo
from .store import FileStore

T = TypeVar("T")

# Raise this when the same file, size and crop would be read into other pixels.
PREPROCESSING_VERSION = 1

# For a small entry, opening its file and parsing it is nearly all of the cost of a read.
REMEMBERED_BYTES, LARGEST_REMEMBERED = 64 * 2**20, 64 * 2**10

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_FRAME_HEADER = struct.Struct("<4I")  # the type, channels, height and width
_FACTS_BYTES = 256  # records of one entry have one size


class Facts(NamedTuple):
    """What was found in a file when it had this signature, so that it need not be opened again."""

    signature: str
    digest: str
    info: MediaInfo


class Encodings:
    """Clips are those of `encoder`. `obstacle` says why none can be kept, if so. Texts always are."""

    def __init__(self, store: FileStore, encoder: str, obstacle: str | None = None) -> None:
        self.store, self.encoder, self.obstacle = store, encoder, obstacle
        self._recent: LRUCache[Hashable, tuple[Any, int]] = LRUCache(REMEMBERED_BYTES, itemgetter(1))

    def _read(self, key: str, parse: Callable[[list[bytes]], T], first: int = 0, count: int = 1) -> T | None:
        """An entry never changes, so the small ones are remembered. The caller must not change them."""
        found: T | None = self._recent.get((key, first, count), (None, 0))[0]
        if found is None and (records := self.store.read(key, first, count)) is not None:
            found, size = parse(records), count * len(records[0]) + 1024
            if size <= LARGEST_REMEMBERED:
                self._recent[key, first, count] = found, size
        return found

    def read_facts(self, signature: str) -> Facts | None:
        def parse(records: list[bytes]) -> Facts:
            digest, info = json.loads(records[0])
            return Facts(signature, digest, MediaInfo(*info))

        return self._read(f"facts/{PREPROCESSING_VERSION}/{signature}", parse)

    def write_facts(self, facts: Facts | None) -> None:
        if facts is not None:
            record = json.dumps([facts.digest, facts.info]).encode().ljust(_FACTS_BYTES)
            self.store.write(f"facts/{PREPROCESSING_VERSION}/{facts.signature}", [record])

    def clip_key(self, facts: Facts, bucket: Bucket, crop: Crop, backend: str) -> str:
        """Buckets that differ only in their frame count share an entry, as do all of an image's."""
        fps = bucket.fps if facts.info.duration else 0
        reading = f"{backend}/{fps}/{bucket.width}x{bucket.height}/{crop.mode}/{crop.flip}"
        return f"clip/{self.store.encoders[self.encoder]}/{PREPROCESSING_VERSION}/{reading}/{facts.digest}"

    def read_clip(self, key: str, first: int, frames: int) -> Tensor | None:
        """The posterior's parameters, `[channels, frames, height, width]`."""
        return self._read(key, _parse_clip, first, frames)

    def write_clip(self, key: str, first: int, encoded: Tensor) -> None:
        frames = encoded.transpose(0, 1).cpu().contiguous()
        header = _FRAME_HEADER.pack(_DTYPES.index(frames.dtype), *frames.shape[1:])
        rows = frames.view(len(frames), -1).view(torch.uint8).numpy()
        self.store.write(key, [header + row.tobytes() for row in rows], first)

    def read_text(self, text: str) -> TextEmbedding | None:
        """A batch of one."""
        return self._read(
            self._text_key(text), lambda found: TextEmbedding(**safetensors.torch.load(found[0]))
        )

    def has_text(self, text: str) -> bool:
        """Whether it was written. Only reading it shows that it is whole."""
        return self.store.has(self._text_key(text))

    def write_text(self, text: str, embedded: TextEmbedding) -> None:
        # Copies, since safetensors refuses a tensor that is a view of another, as a pooled token is.
        copies = embedded.map(lambda tensor: tensor.to("cpu", copy=True).contiguous())
        tensors = {name: tensor for name, tensor in copies._asdict().items() if tensor is not None}
        self.store.write(self._text_key(text), [safetensors.torch.save(tensors)])

    def _text_key(self, text: str) -> str:
        return f"text/{self.store.encoders['embedder']}/{text}"


def _parse_clip(records: list[bytes]) -> Tensor:
    kind, *shape = _FRAME_HEADER.unpack_from(records[0])
    values = bytearray().join(memoryview(record)[_FRAME_HEADER.size :] for record in records)
    return torch.frombuffer(values, dtype=_DTYPES[kind]).view(len(records), *shape).transpose(0, 1)
