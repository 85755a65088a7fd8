"""Pictures with all their captions, from any layout. A video stands for its middle frame."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....utils.cache import BLOCK, on_disk
from ....utils.errors import UserError
from ....utils.interfaces.data import Bucket
from ....utils.media.decoder import Decoder
from ....utils.media.types import Crop, MediaFile, MediaInfo
from ....utils.registry import DATASETS
from ...cache.encodings import Facts
from ...cache.rows import CachedRows, amount
from .clips import CropMode, Window
from .media import MediaDataset, SampleSet


def read_middle(decoder: Decoder, file: MediaFile, info: MediaInfo, bucket: Bucket, crop: Crop) -> Tensor:
    """uint8 `[height, width, 3]`."""
    frames = decoder.read(file, 1, bucket.fps, info.duration / 2, (bucket.width, bucket.height), crop)
    return torch.from_numpy(frames[0])


def _by_key(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {key: [sample[key] for sample in samples] for key in samples[0]}


@DATASETS.register_class()
class CaptionDataset(MediaDataset):
    """A batch has lists of `image` (uint8 `[height, width, 3]`), `caption` and `references`.

    Args:
        crop: stretch to the size, or scale to cover it and cut at the centre or at random.
        flip: mirror half of the training samples.
        sample_set: what to write into the run folder and train on, if there is no `data.path`.
    """

    scored_rows = 50

    def __init__(
        self,
        data: Any,
        run_dir: Path,
        world: Any,
        crop: CropMode = "stretch",
        flip: bool = False,
        sample_set: SampleSet | None = None,
    ) -> None:
        if set(data.frame_lens) != {1} or data.aspect_buckets:
            raise UserError("data.dataset: CaptionDataset needs data.frame_lens=[1], and no aspect_buckets")
        super().__init__(data, run_dir, world, crop, flip, sample_set)

    def held_out(self, split: Any) -> MediaDataset | None:
        """Framed as `predict` frames a picture."""
        if other := super().held_out(split):
            other.flip, other.crop = False, "center" if self.crop == "random" else self.crop
        return other

    def draw(
        self,
        row: int,
        file: MediaFile,
        signature: str,
        info: MediaInfo,
        bucket: Bucket,
        rng: np.random.Generator,
    ) -> tuple[Window, str]:
        window, caption = super().draw(row, file, signature, info, bucket, rng)
        return window._replace(first=0), caption

    def decode(self, window: Window) -> Tensor:
        info = self.info(window.file, window.signature)
        return read_middle(self.decoder, window.file, info, window.bucket, window.crop)

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> dict[str, Any]:
        sample = super().load(row, bucket, rng)
        return {
            "image": sample["video"].clone(),
            "caption": sample["caption"],
            "references": self.captions(row),
        }

    def collate(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return _by_key(samples) | {"image": torch.stack([sample["image"] for sample in samples])}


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
        return _by_key(samples)

    def is_complete(self, row: int) -> bool:
        return all(
            self._cache.read_features(self._key(window)[0]) is not None for window in self._windows(row)
        )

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

    def _key(self, window: Window) -> tuple[str, Facts | None]:
        """The entry's key, and the file's facts if the cache lacks those."""
        stored = self._cache.read_facts(window.signature)
        facts = stored or self._new_facts(window.file, window.signature)
        key = self._cache.clip_key(facts, window.bucket, window.crop, self._dataset.backend, "embedder")
        return key, None if stored else facts

    def _find(self, window: Window) -> Tensor | Lacking:
        key, new_facts = self._key(window)
        features = self._cache.read_features(key)
        return Lacking(key, self._dataset.decode(window), new_facts) if features is None else features
