"""What the cache holds, under which keys: posteriors frame by frame, embeddings, and facts on files."""

import json
import struct
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ...utils.cache import CacheStore
from ...utils.interfaces.components import TextEmbedding
from ...utils.interfaces.data import Bucket
from ...utils.media.types import Crop, MediaInfo

# Raise this when the same file, size and crop would be read into other pixels.
PREPROCESSING_VERSION = 1

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_FRAME_HEADER = struct.Struct("<4I")  # the type, channels, height and width
_FACTS_BYTES = 256  # records of one entry have one size


class Facts(NamedTuple):
    """What was found in a file when it had this signature, so that it need not be opened again."""

    signature: str
    digest: str
    info: MediaInfo


class Encodings:
    """`obstacle` says why clips cannot be kept, if they cannot. Texts always are."""

    def __init__(self, store: CacheStore, obstacle: str | None) -> None:
        self.store, self.obstacle = store, obstacle

    def read_facts(self, signature: str) -> Facts | None:
        if (records := self.store.read(f"facts/{PREPROCESSING_VERSION}/{signature}")) is None:
            return None
        digest, info = json.loads(records[0])
        return Facts(signature, digest, MediaInfo(*info))

    def write_facts(self, facts: Facts) -> None:
        record = json.dumps([facts.digest, facts.info]).encode().ljust(_FACTS_BYTES)
        self.store.write(f"facts/{PREPROCESSING_VERSION}/{facts.signature}", [record])

    def clip_key(self, facts: Facts, bucket: Bucket, crop: Crop, backend: str, encoder: str) -> str:
        """Buckets that differ only in their frame count share an entry, as do all of an image's."""
        fps = bucket.fps if facts.info.duration else 0
        reading = (
            f"{PREPROCESSING_VERSION}/{backend}/{fps}/{bucket.width}x{bucket.height}/{crop.mode}/{crop.flip}"
        )
        return f"clip/{self.store.encoders[encoder]}/{reading}/{facts.digest}"

    def read_clip(self, key: str, first: int, frames: int) -> Tensor | None:
        """The posterior's parameters, `[channels, frames, height, width]`."""
        if (records := self.store.read(key, first, frames)) is None:
            return None
        kind, *shape = _FRAME_HEADER.unpack_from(records[0])
        values = bytearray().join(memoryview(record)[_FRAME_HEADER.size :] for record in records)
        return torch.frombuffer(values, dtype=_DTYPES[kind]).view(frames, *shape).transpose(0, 1)

    def write_clip(self, key: str, first: int, encoded: Tensor) -> None:
        frames = encoded.transpose(0, 1).cpu().contiguous()
        header = _FRAME_HEADER.pack(_DTYPES.index(frames.dtype), *frames.shape[1:])
        rows = frames.view(len(frames), -1).view(torch.uint8).numpy()
        self.store.write(key, [header + row.tobytes() for row in rows], first)

    def read_features(self, key: str) -> Tensor | None:
        """A picture's embedding, `[tokens, dim]`."""
        found = self.read_clip(key, 0, 1)
        return None if found is None else found[0, 0]

    def write_features(self, key: str, features: Tensor) -> None:
        self.write_clip(key, 0, features[None, None])

    def read_text(self, text: str) -> TextEmbedding | None:
        """A batch of one."""
        records = self.store.read(self._text_key(text))
        return None if records is None else TextEmbedding(**safetensors.torch.load(records[0]))

    def write_text(self, text: str, embedded: TextEmbedding) -> None:
        tensors = {name: t.cpu().contiguous() for name, t in embedded._asdict().items() if t is not None}
        self.store.write(self._text_key(text), [safetensors.torch.save(tensors)])

    def _text_key(self, text: str) -> str:
        return f"text/{self.store.encoders['embedder']}/{text}"
