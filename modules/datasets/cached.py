"""A media data set that decodes a clip only when the cache lacks it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import Unfit, Unusable
from ...utils.interfaces.components import TextEmbedding
from ...utils.interfaces.data import Bucket, Pool
from ...utils.media.types import MediaFile
from ...utils.memo import Memo
from .encodings import Encodings, Facts
from .media import MediaDataset, Window

FILL_FRAMES = 64  # frames decoded at a time by `cineloom cache`
ESTIMATE_ROWS = 16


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


class CachedMedia:
    """It makes the same draws as the data set that it wraps, so the cache changes nothing but speed."""

    def __init__(
        self,
        dataset: MediaDataset,
        cache: Encodings,
        buckets: Sequence[Bucket],
        entry_bytes: Callable[[], tuple[int, int]],
    ) -> None:
        self._dataset, self._cache, self._buckets, self._entry_bytes = dataset, cache, buckets, entry_bytes
        self._facts: Memo[str, Facts] = Memo(16384)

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

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> Sample:
        file, signature = self._dataset.locate(row)
        facts, is_new = (None, False) if self._cache.obstacle else self._find_facts(file, signature)
        info = facts.info if facts else self._dataset.info(file, signature)
        window, caption = self._dataset.draw(row, file, signature, info, bucket, rng)
        text = self._cache.read_text(caption)
        if facts is None:
            return Sample(Entry(text is not None), self._dataset.read(window), caption, text, bucket.fps)
        key = self._key(facts, window)
        encoded = self._cache.read_clip(key, window.first, bucket.frames)
        entry = Entry(text is not None, encoded is not None, key, window.first, facts if is_new else None)
        return Sample(
            entry, self._dataset.read(window) if encoded is None else encoded, caption, text, bucket.fps
        )

    def collate(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """`encoded` and `text` have the samples that were found, and `video` those that were not."""
        batch: dict[str, Any] = {
            "cached": [sample.entry for sample in samples],
            "caption": [sample.caption for sample in samples],
            "fps": torch.tensor([sample.fps for sample in samples]),
        }
        for key, has_clip in {"encoded": True, "video": False}.items():
            if clips := [sample.clip for sample in samples if sample.entry.has_clip == has_clip]:
                batch[key] = torch.stack(clips)
        if texts := [sample.text for sample in samples if sample.text is not None]:
            batch["text"] = TextEmbedding.join(texts)
        return batch

    def is_complete(self, row: int) -> bool:
        return not self._missing_captions(row) and next(self._missing_windows(row), None) is None

    def missing(self, row: int) -> Iterator[Mapping[str, Any]]:
        for facts, window in self._missing_windows(row):
            entry = Entry(False, False, self._key(facts, window), window.first, facts)
            yield {"cached": [entry], "video": self._dataset.read(window)[None]}
        yield {"caption": self._missing_captions(row)}

    def describe(self) -> str:
        frame_bytes, text_bytes = self._entry_bytes()
        sizes = []
        for row in np.unique(np.linspace(0, len(self) - 1, ESTIMATE_ROWS).astype(int)).tolist():
            try:
                frames = sum(window.bucket.frames for window in self._windows(row))
            except Unusable:
                frames = 0  # training names such rows when it meets them
            sizes.append(frames * frame_bytes + len(self._dataset.captions(row)) * text_bytes)
        kept = f"text alone, since {self._cache.obstacle}" if self._cache.obstacle else "latents and text"
        flips = ", each clip as it is and flipped" if self._dataset.flip and not self._cache.obstacle else ""
        return f"it keeps {kept}{flips}; about {np.mean(sizes) * len(self) / 1e9:.3g} GB when full"

    def _missing_captions(self, row: int) -> list[str]:
        next(self._windows(row), None)  # an unusable row has nothing to cache
        return [caption for caption in self._dataset.captions(row) if self._cache.read_text(caption) is None]

    def _missing_windows(self, row: int) -> Iterator[tuple[Facts, Window]]:
        for window in self._windows(row):
            facts, _ = self._find_facts(window.file, window.signature)
            if self._cache.read_clip(self._key(facts, window), window.first, window.bucket.frames) is None:
                yield facts, window

    def _windows(self, row: int) -> Iterator[Window]:
        """Windows that cover every frame which training may ask of this row."""
        file, signature = self._dataset.locate(row)
        known = self._cache.read_facts(signature)
        info = known.info if known else self._dataset.info(file, signature)
        fitting = [b for b in self._buckets if self._dataset.takes(row, b) and info.windows(b.frames, b.fps)]
        if not fitting:
            raise Unfit("too short")
        grids = {b._replace(frames=1, fps=b.fps if info.duration else 1.0) for b in fitting}
        for grid in sorted(grids) if not self._cache.obstacle else ():
            total = info.windows(1, grid.fps)
            for crop in self._dataset.fixed_crops():
                for first in range(0, total, FILL_FRAMES):
                    yield Window(
                        file, signature, grid._replace(frames=min(FILL_FRAMES, total - first)), first, crop
                    )

    def _find_facts(self, file: MediaFile, signature: str) -> tuple[Facts, bool]:
        """The file's facts, and whether the cache lacks them."""
        if stored := self._cache.read_facts(signature):
            return stored, False
        if (facts := self._facts.get(signature)) is None:
            info = self._dataset.info(file, signature)
            facts = self._facts.put(signature, Facts(signature, self._dataset.decoder.digest(file), info))
        return facts, True

    def _key(self, facts: Facts, window: Window) -> str:
        return self._cache.clip_key(facts, window.bucket, window.crop, self._dataset.backend)
