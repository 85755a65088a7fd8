"""A media data set that decodes a clip only when the cache lacks it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import Unusable
from ...utils.interfaces.components import TextEmbedding
from ...utils.interfaces.data import Bucket
from ...utils.media.types import MediaFile, MediaInfo
from ..datasets.video.clips import Window
from ..datasets.video.media import MediaDataset
from .encodings import Encodings, Facts
from .rows import CachedRows, amount
from .store import BLOCK, on_disk

FILL_FRAMES = 64  # frames decoded at a time by `cineloom cache`
ESTIMATE_FILES = 16  # the estimate opens this many files
ESTIMATE_ROWS = 4096  # and counts this many rows' texts


@dataclass(frozen=True)
class Entry:
    """How one sample of a batch stands with the cache. The rank writes what is new; workers only read."""

    has_text: bool
    has_clip: bool = False
    clip_key: str = ""
    first_frame: int = 0
    new_facts: Facts | None = None


class Sample(NamedTuple):
    entry: Entry
    clip: Tensor  # the posterior if it was cached, else the frames
    caption: str
    text: TextEmbedding | None
    fps: float
    frames: Tensor | None = None  # for conditions that are computed from pixels


class CachedMedia(CachedRows[tuple[int, int]]):
    """Posteriors and text embeddings. `entry_bytes` gives the size of one frame's and of one text's."""

    def __init__(
        self,
        dataset: MediaDataset,
        cache: Encodings,
        entry_bytes: Callable[[], tuple[int, int]],
        with_frames: bool,
    ) -> None:
        super().__init__(dataset, cache, entry_bytes)
        self._with_frames = with_frames

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> Sample:
        file, signature = self._dataset.locate(row)
        window, caption = self._dataset.draw(row, file, signature, self._info(file, signature), bucket, rng)
        text = self._cache.read_text(caption)
        if self._cache.obstacle:
            return Sample(Entry(text is not None), self._dataset.read(window), caption, text, bucket.fps)
        key, new_facts = self._key(window, "auto_encoder")
        encoded = self._cache.read_clip(key, window.first, bucket.frames)
        entry = Entry(text is not None, encoded is not None, key, window.first, new_facts)
        clip = self._dataset.read(window) if encoded is None else encoded
        frames = self._dataset.read(window) if self._with_frames else None
        return Sample(entry, clip, caption, text, bucket.fps, frames)

    def collate(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """A `ClipBatch`."""
        batch: dict[str, Any] = {
            "cached": [sample.entry for sample in samples],
            "caption": [sample.caption for sample in samples],
            "fps": torch.tensor([sample.fps for sample in samples]),
        }
        for key, has_clip in {"encoded": True, "video": False}.items():
            if clips := [sample.clip for sample in samples if sample.entry.has_clip == has_clip]:
                batch[key] = torch.stack(clips)
        if frames := [sample.frames for sample in samples if sample.frames is not None]:
            batch["frames"] = torch.stack(frames)
        if texts := [sample.text for sample in samples if sample.text is not None]:
            batch["text"] = TextEmbedding.join(texts)
        return batch

    def is_complete(self, row: int) -> bool:
        return next(self._missing_windows(row), None) is None and not self._missing_captions(row)

    def missing(self, row: int) -> Iterator[Mapping[str, Any]]:
        for key, window in self._missing_windows(row):
            yield {"clip": (key, window.first, self._dataset.decode(window))}
        yield {"captions": self._missing_captions(row)}

    def describe(self) -> str:
        kept = f"text alone, since {self._cache.obstacle}" if self._cache.obstacle else "latents and text"
        flips = ", each clip as it is and flipped" if self._dataset.flip and not self._cache.obstacle else ""
        return f"it keeps {kept}{flips}; about {amount(self._estimate())} when full"

    def _estimate(self) -> float:
        """The full cache's size in bytes, from a sample of the rows."""
        frame_bytes, text_bytes = self._entry_bytes()
        rows = np.random.default_rng(0).choice(len(self), min(len(self), ESTIMATE_ROWS), False).tolist()
        texts = len({caption for row in rows for caption in self._dataset.captions(row)}) / len(rows)
        pixels = math.prod(self._dataset.sizes[0])
        total, tried, present = 0.0, 0, 0
        while tried < len(rows) and present < ESTIMATE_FILES:
            row, tried = rows[tried], tried + 1
            with suppress(Unusable):  # training names such rows when it meets them
                file, signature = self._dataset.locate(row)
                present += 1
                info = self._info(file, signature)
                for _, _, (_, fps, *size), first, _ in self._windows(row, file, signature, info):
                    if first == 0:  # one entry holds all the windows of a grid
                        total += on_disk(info.windows(1, fps) * frame_bytes * math.prod(size) // pixels)
                total += BLOCK * (not self._cache.obstacle) + texts * on_disk(text_bytes)
        return total / tried * len(self)

    def _missing_captions(self, row: int) -> list[str]:
        return [caption for caption in self._dataset.captions(row) if self._cache.read_text(caption) is None]

    def _missing_windows(self, row: int) -> Iterator[tuple[str, Window]]:
        file, signature = self._dataset.locate(row)
        for window in self._windows(row, file, signature, self._info(file, signature)):
            key, _ = self._key(window, "auto_encoder")
            if self._cache.read_clip(key, window.first, window.bucket.frames) is None:
                yield key, window

    def _windows(self, row: int, file: MediaFile, signature: str, info: MediaInfo) -> Iterator[Window]:
        """Windows that cover every frame of this row which training may ask of the cache."""
        buckets = self._dataset.buckets_for(row, info)
        grids = {b._replace(frames=1, fps=b.fps if info.duration else 1.0) for b in buckets}
        for grid in sorted(grids) if not self._cache.obstacle else ():
            total = info.windows(1, grid.fps)
            for crop, first in product(self._dataset.fixed_crops(), range(0, total, FILL_FRAMES)):
                yield Window(
                    file, signature, grid._replace(frames=min(FILL_FRAMES, total - first)), first, crop
                )
