"""A caption data set that reads a picture only when the cache lacks its features."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...utils.interfaces.data import Bucket
from ..datasets.video.captions import by_key
from ..datasets.video.clips import Window
from .encodings import Encodings, Facts
from .rows import CachedRows, amount
from .store import BLOCK, on_disk


class Lacking(NamedTuple):
    """A picture that the cache lacks. The rank encodes and writes it; workers only read."""

    key: str
    pixels: Tensor
    new_facts: Facts | None


class CachedFeatures(CachedRows[int]):
    """A batch has `features` in place of `image`: each is `[tokens, dim]`, or a `Lacking`."""

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> dict[str, Any]:
        file, signature = self._dataset.locate(row)
        window, caption = self._dataset.draw(row, file, signature, self._info(file, signature), bucket, rng)
        return {"features": self._find(window), "caption": caption, "references": self._dataset.captions(row)}

    def collate(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return by_key(samples)

    def is_complete(self, row: int) -> bool:
        keys = (self._key(window, "embedder")[0] for window in self._windows(row))
        return all(self._cache.read_features(key) is not None for key in keys)

    def missing(self, row: int) -> Iterator[Mapping[str, Any]]:
        found = map(self._find, self._windows(row))
        return ({"lacking": item} for item in found if isinstance(item, Lacking))

    def describe(self) -> str:
        size = len(self) * (BLOCK + len(self._dataset.fixed_crops()) * on_disk(self._entry_bytes()))
        flips = ", as it is and flipped" * self._dataset.flip
        return f"it keeps each picture's features{flips}; about {amount(size)} when full"

    def _windows(self, row: int) -> list[Window]:
        file, signature = self._dataset.locate(row)
        return [Window(file, signature, self._dataset.buckets[0], 0, c) for c in self._dataset.fixed_crops()]

    def _find(self, window: Window) -> Tensor | Lacking:
        key, new_facts = self._key(window, "embedder")
        features = self._cache.read_features(key)
        return Lacking(key, self._dataset.decode(window), new_facts) if features is None else features


@dataclass
class FeatureWriter:
    """The rank's side of `CachedFeatures`."""

    cache: Encodings
    embed: Callable[[Tensor], Tensor]

    def store(self, items: Iterable[Mapping[str, Any]]) -> None:
        for item in items:
            self.cache.write_facts(item.get("facts"))
            if "lacking" in item:
                self.features(item["lacking"])

    def features(self, item: Tensor | Lacking) -> Tensor:
        """Each is encoded alone, since kernels round differently in another batch."""
        if isinstance(item, Tensor):
            return item
        if (features := self.cache.read_features(item.key)) is None:
            self.cache.write_features(item.key, features := self.embed(item.pixels[None])[0])
        self.cache.write_facts(item.new_facts)
        return features
