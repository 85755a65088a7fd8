"""What all data sets that read through the cache share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from ...utils.interfaces.data import Bucket, CachedDataset, Pool
from ...utils.media.types import MediaFile, MediaInfo
from ..datasets.video.clips import Window
from ..datasets.video.media import MediaDataset
from .encodings import Encodings, Facts

Sizes = TypeVar("Sizes")


class CachedRows(CachedDataset, Generic[Sizes]):
    """It makes the same draws as the data set that it wraps, so the cache changes nothing but speed."""

    def __init__(self, dataset: MediaDataset, cache: Encodings, entry_bytes: Callable[[], Sizes]) -> None:
        self._dataset, self._cache, self._entry_bytes = dataset, cache, entry_bytes
        self._facts: LRUCache[str, Facts] = LRUCache(16384)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_entry_bytes": None}  # it is bound to the task, which workers never need

    def __len__(self) -> int:
        return len(self._dataset)

    def name(self, row: int) -> str:
        return self._dataset.name(row)

    def fingerprint(self) -> str:
        return self._dataset.fingerprint()

    def pools(self, bucket: Bucket) -> list[Pool]:
        return self._dataset.pools(bucket)

    def examine(self, row: int) -> Iterator[Mapping[str, Any]]:
        file, signature = self._dataset.locate(row)
        if not self._cache.obstacle and self._cache.read_facts(signature) is None:
            yield {"facts": self._new_facts(file, signature)}

    def _info(self, file: MediaFile, signature: str) -> MediaInfo:
        stored = self._cache.read_facts(signature)
        return stored.info if stored else self._dataset.info(file, signature)

    def _key(self, window: Window, encoder: str) -> tuple[str, Facts | None]:
        """The entry's key, and the file's facts if the cache lacks those."""
        stored = self._cache.read_facts(window.signature)
        facts = stored or self._new_facts(window.file, window.signature)
        key = self._cache.clip_key(facts, window.bucket, window.crop, self._dataset.backend, encoder)
        return key, None if stored else facts

    def _new_facts(self, file: MediaFile, signature: str) -> Facts:
        if (facts := self._facts.get(signature)) is None:
            info = self._dataset.info(file, signature)
            facts = self._facts[signature] = Facts(signature, self._dataset.decoder.digest(file), info)
        return facts


def amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.2f} MB"
