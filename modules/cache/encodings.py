"""What the cache holds, under which keys: posteriors, embeddings, and facts on files."""

import json
import logging
import struct
from collections.abc import Callable, Hashable, Iterable
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import safetensors.torch
import torch
from cachetools import LRUCache
from torch import Tensor

from ...utils.interfaces.components import Opening, OpeningUse, TextEmbedding
from ...utils.media.types import MediaInfo
from ..datasets.video.clips import Window
from .layouts import ByWindow, Place
from .padding import with_padding, without_padding
from .store import FileStore

log = logging.getLogger(__name__)

T = TypeVar("T")

# Raise this when the same file, size and crop would be read into other pixels.
PREPROCESSING_VERSION = 1
# Raise this when some files only are read otherwise, and their digests say so. The others keep their entries.
FACTS_VERSION = 2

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
    whole: "Facts | None" = None  # of an excerpt's file, if the cache lacks those


class Encodings:
    """Clips are those of `encoder`. `obstacle` says why none can be kept, if so. Texts always are.

    What is not finite is neither written nor, from an older cache, read.
    """

    def __init__(
        self,
        store: FileStore,
        encoder: str,
        layout: ByWindow,
        obstacle: str | None = None,
        opening_use: OpeningUse | None = None,
    ) -> None:
        self.opening_use = opening_use
        self.store, self.encoder, self.layout, self.obstacle = store, encoder, layout, obstacle
        self._recent: LRUCache[Hashable, tuple[Any, int]] = LRUCache(REMEMBERED_BYTES, itemgetter(1))

    def _read(
        self, key: str, parse: Callable[[list[bytes]], T | None], first: int = 0, count: int = 1
    ) -> T | None:
        """An entry never changes, so the small ones are remembered. The caller must not change them."""
        found: T | None = self._recent.get((key, first, count), (None, 0))[0]
        if found is None and (records := self.store.read(key, first, count)) is not None:
            found, size = parse(records), count * len(records[0]) + 1024
            if size <= LARGEST_REMEMBERED:
                self._recent[key, first, count] = found, size
        return found

    def read_facts(self, signature: str, version: int = FACTS_VERSION) -> Facts | None:
        def parse(records: list[bytes]) -> Facts:
            digest, info = json.loads(records[0])
            return Facts(signature, digest, MediaInfo(*info))

        return self._read(f"facts/{version}/{signature}", parse)

    def write_facts(self, facts: Facts | None) -> None:
        if facts is not None:
            record = json.dumps([facts.digest, facts.info]).encode().ljust(_FACTS_BYTES)
            self.store.write(f"facts/{FACTS_VERSION}/{facts.signature}", [record])
            self.write_facts(facts.whole)

    def place(self, facts: Facts, window: Window, backend: str) -> Place:
        """All of an image's buckets of one size share an entry."""
        bucket, crop = window.bucket, window.crop
        fps = bucket.fps if facts.info.duration else 0
        reading = f"{backend}/{fps}/{bucket.width}x{bucket.height}/{crop.mode}/{crop.flip}"
        key = f"clip/{self.store.encoders[self.encoder]}/{PREPROCESSING_VERSION}/{reading}/{facts.digest}"
        place = self.layout.place(key, window.first, bucket.frames)
        if self.opening_use is None or bucket.frames == 1:
            return place
        opening = f"{key}/opening of {self.opening_use.frames(bucket.frames)} from {window.first}"
        return place._replace(opening=opening, frames=bucket.frames)

    def read_opening(self, key: str) -> Opening | None:
        """A batch of one."""
        return Opening(**tensors) if (tensors := self._read(key, _parse_tensors)) else None

    def write_opening(self, key: str, opening: Opening) -> None:
        tensors = {name: t.contiguous() for name, t in opening._asdict().items() if t is not None}
        if self._may_keep(self.encoder, tensors.values()):
            self.store.write(key, [safetensors.torch.save(tensors)])

    def read_clip(self, place: Place) -> Tensor | None:
        """The posterior's parameters, `[channels, frames, height, width]`."""
        if place.records is not None:
            return self._read(place.key, _parse_frames, place.first, place.records)
        tensors = self._read(place.key, _parse_tensors)
        return tensors["encoded"] if tensors else None

    def write_clip(self, place: Place, encoded: Tensor) -> None:
        """`encoded` is on the CPU."""
        if not self._may_keep(self.encoder, [encoded]):
            return
        if place.records is None:
            self.store.write(place.key, [safetensors.torch.save({"encoded": encoded.contiguous()})])
            return
        frames = encoded.transpose(0, 1).contiguous()
        header = _FRAME_HEADER.pack(_DTYPES.index(frames.dtype), *frames.shape[1:])
        records = [header + row.tobytes() for row in frames.view(len(frames), -1).view(torch.uint8).numpy()]
        self.store.write(place.key, records, place.first, lambda old: _parse_frames([old]) is not None)

    def read_text(self, text: str) -> TextEmbedding | None:
        """A batch of one."""
        found = next(filter(None, (self._read(key, _parse_tensors) for key in self._text_keys(text))), None)
        return with_padding(found) if found else None

    def has_text(self, text: str) -> bool:
        """Whether it was written. Only reading shows whether it is still whole."""
        return self.store.has(self._text_keys(text)[0]) or self.read_text(text) is not None

    def write_text(self, text: str, embedded: TextEmbedding) -> None:
        """`embedded` is on the CPU."""
        tensors = without_padding(embedded)
        if self._may_keep("embedder", tensors.values()):
            self.store.write(self._text_keys(text)[0], [safetensors.torch.save(tensors)])

    def _text_keys(self, text: str) -> list[str]:
        """The first release kept the padding. It may share the folder, so it keeps its key to itself."""
        return [f"{kind}/{self.store.encoders['embedder']}/{text}" for kind in ("unpadded text", "text")]

    def _may_keep(self, encoder: str, tensors: Iterable[Tensor]) -> bool:
        if all(map(_is_finite, tensors)):
            return True
        if not self.store.not_finite[encoder]:
            log.warning("The %s gives values that are not finite, and those are not cached", encoder)
        self.store.not_finite[encoder] += 1
        return False


def _parse_frames(records: list[bytes]) -> Tensor | None:
    kind, *shape = _FRAME_HEADER.unpack_from(records[0])
    values = bytearray().join(memoryview(record)[_FRAME_HEADER.size :] for record in records)
    frames = torch.frombuffer(values, dtype=_DTYPES[kind]).view(len(records), *shape)
    return frames.transpose(0, 1) if _is_finite(frames) else None


def _parse_tensors(records: list[bytes]) -> dict[str, Tensor] | None:
    tensors = safetensors.torch.load(records[0])
    return tensors if all(map(_is_finite, tensors.values())) else None


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.isfinite().all())
