"""Data sets that decode a clip or a picture only when the cache lacks it."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, TypeVar

import numpy as np
import torch
from cachetools import LRUCache

from ...utils.errors import Unfit, Unusable
from ...utils.interfaces.components import TextEmbedding
from ...utils.interfaces.data import Bucket, CachedDataset, Pool
from ...utils.media.read import rendition
from ...utils.media.types import MediaFile, MediaInfo
from ..datasets.video.captions import by_key
from ..datasets.video.clips import Window
from ..datasets.video.masks import collate_masked
from ..datasets.video.media import MediaDataset
from ..datasets.video.pairs import REJECTED, blaming_rejected, collate_paired
from .encodings import Encodings, Facts
from .layouts import ByFrame, ByWindow, Place
from .store import BLOCK, on_disk

T = TypeVar("T")

ESTIMATE_FILES = 16  # the estimate opens this many files
ESTIMATE_ROWS = 4096  # and counts this many rows' texts


@dataclass
class Entry:
    """How one sample of a batch stands with the cache. The rank writes what is new; workers only read."""

    has_clip: bool = False
    place: Place | None = None
    new_facts: Facts | None = None
    has_text: bool = False


@dataclass(eq=False)
class CachedRows(CachedDataset):
    """It makes the same draws as the data set that it wraps, so the cache changes nothing but speed."""

    dataset: MediaDataset
    cache: Encodings
    entry_bytes: Callable[[], Any]
    _facts: LRUCache[str, Facts] = field(init=False, default_factory=lambda: LRUCache(16384))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"entry_bytes": None}  # it is bound to the task, which workers never need

    def __len__(self) -> int:
        return len(self.dataset)

    def name(self, row: int) -> str:
        return self.dataset.name(row)

    def row_fields(self, row: int) -> Mapping[str, Any]:
        return self.dataset.row_fields(row)

    def repeated_draws(self) -> int:
        return self.dataset.repeated_draws()

    def fingerprint(self) -> str:
        return self.dataset.fingerprint()

    def pools(self, bucket: Bucket) -> list[Pool]:
        return self.dataset.pools(bucket)

    def expect_rows(self, rows: Iterable[int]) -> None:
        self.dataset.expect_rows(filter(self._needs_file, rows))

    def collate(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Each field has those samples that have it."""
        joins: dict[str, Any] = {"fps": torch.tensor, "text": TextEmbedding.join}
        joins |= dict.fromkeys(("encoded", "video", "frames"), torch.stack)
        return {key: joins.get(key, list)(values) for key, values in by_key(samples).items()}

    def examine(self, row: int) -> Iterator[Mapping[str, Any]]:
        for file, signature in self._files(row):
            if not self.cache.obstacle and self.cache.read_facts(signature) is None:
                with self._blaming(row, file):
                    facts = self._new_facts(file, signature)
                yield {"facts": facts}

    def is_complete(self, row: int) -> bool:
        return next(self._missing_windows(row), None) is None

    def missing(self, row: int) -> Iterator[Mapping[str, Any]]:
        for place, window in self._missing_windows(row):
            with self._blaming(row, window.file):
                frames = self._decode(window)
            yield {"clip": (place, frames)}

    def _files(self, row: int) -> list[tuple[MediaFile, str]]:
        """The row's file, or both of a pair, with their signatures."""
        return [*filter(None, (self.dataset.locate(row), self.dataset.locate_rejected(row)))]

    def _blaming(self, row: int, file: MediaFile) -> AbstractContextManager[None]:
        rejected = self.dataset.locate_rejected(row)
        return blaming_rejected(file) if rejected and rejected[0] == file else nullcontext()

    def _needs_file(self, row: int) -> bool:
        """A file whose facts are kept has been through the cache, and is not downloaded on a guess."""
        try:
            files = self._files(row)
        except Unusable:  # loading the row will say so
            return False
        return bool(self.cache.obstacle) or any(
            self.cache.read_facts(signature) is None for _, signature in files
        )

    def _sample(self, window: Window, caption: str) -> dict[str, Any]:
        """With the clip as `encoded` if the cache has it, and else with its frames as `video`."""
        entry, encoded = Entry(), None
        if not self.cache.obstacle:
            place, new_facts = self._place(window)
            encoded = self.cache.read_clip(place)
            entry = Entry(encoded is not None, place, new_facts)
        clip = {"video": self._read(window)} if encoded is None else {"encoded": encoded}
        return {"cached": entry, "caption": caption, **clip}

    def _read(self, window: Window) -> torch.Tensor:
        return _of_version(self.dataset.read(window), window.file, window.signature)

    def _decode(self, window: Window) -> torch.Tensor:
        return _of_version(self.dataset.decode(window), window.file, window.signature)

    def _windows(self, row: int, file: MediaFile, signature: str, info: MediaInfo) -> Iterator[Window]:
        """Windows that cover every frame of this row which training may ask of the cache."""
        raise NotImplementedError

    def _missing_windows(self, row: int) -> Iterator[tuple[Place, Window]]:
        file, signature = self.dataset.locate(row)
        for window in self._windows(row, file, signature, self._info(file, signature)):
            place, _ = self._place(window)
            if self.cache.read_clip(place) is None:
                yield place, window

    def _info(self, file: MediaFile, signature: str) -> MediaInfo:
        stored = self.cache.read_facts(signature)
        return stored.info if stored else self.dataset.info(file, signature)

    def _place(self, window: Window) -> tuple[Place, Facts | None]:
        """Its place in the cache, and the file's facts if the cache lacks those."""
        stored = self.cache.read_facts(window.signature)
        facts = stored or self._new_facts(window.file, window.signature)
        return self.cache.place(facts, window, self.dataset.backend), None if stored else facts

    def _new_facts(self, file: MediaFile, signature: str) -> Facts:
        if (facts := self._facts.get(signature)) is None:
            find = self._file_facts if file.excerpt is None else self._excerpt_facts
            facts = self._facts[signature] = _of_version(find(file, signature), file, signature)
        return facts

    def _file_facts(self, file: MediaFile, signature: str) -> Facts:
        """Those that the first release found still hold, unless the file's pixels are now read otherwise."""
        released = self.cache.read_facts(signature, version=1)
        if released is not None and not self.dataset.decoder.call(rendition, file):
            return released
        info = self.dataset.info(file, signature)
        return Facts(signature, self.dataset.decoder.digest(file), info)

    def _excerpt_facts(self, file: MediaFile, signature: str) -> Facts:
        """They follow from the whole file's, which are kept too, so that no other worker or run hashes it."""
        assert file.excerpt is not None
        info, of_whole = self.dataset.info(file, signature), file.whole().signature()
        stored = self.cache.read_facts(of_whole)
        whole = stored or self._new_facts(file.whole(), of_whole)
        digest = hashlib.sha256((whole.digest + file.excerpt.key()).encode()).hexdigest()
        return Facts(signature, digest, info, None if stored else whole)


class CachedFeatures(CachedRows):
    """Each picture's features, kept as a clip of one frame and one channel. `entry_bytes` is their size."""

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> dict[str, Any]:
        window, caption = self.dataset.draw(row, bucket, rng, self._info)
        return self._sample(window, caption) | {"references": self.dataset.captions(row)}

    def describe(self) -> str:
        size = len(self) * (BLOCK + len(self.dataset.fixed_crops()) * on_disk(self.entry_bytes()))
        flips = ", as it is and flipped" * self.dataset.flip
        return f"it keeps each picture's features{flips}; about {_amount(size)} when full"

    def _windows(self, row: int, file: MediaFile, signature: str, info: MediaInfo) -> Iterator[Window]:
        return (Window(file, signature, self.dataset.buckets[0], 0, c) for c in self.dataset.fixed_crops())


@dataclass(eq=False)
class CachedMedia(CachedRows):
    """Posteriors and texts, as a `ClipBatch`. `entry_bytes` gives a latent frame's size, and any text's."""

    with_frames: bool  # for conditions that are computed from pixels
    with_video: bool = False  # for a task that may read `video` even where the latents are cached

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> dict[str, Any]:
        window, caption = self.dataset.draw(row, bucket, rng, self._info)
        mask = self.dataset.read_mask(row, window, self._info)
        sample = self._clip(window, caption) | mask
        if other := self.dataset.rejected_window(row, window):
            with blaming_rejected(other.file):
                sample[REJECTED] = self._clip(other, caption) | mask
        return sample

    def _clip(self, window: Window, caption: str) -> dict[str, Any]:
        sample: dict[str, Any] = self._sample(window, caption) | {"fps": window.bucket.fps}
        if (text := self.cache.read_text(caption)) is not None:
            sample["text"], sample["cached"].has_text = text, True
        if self.with_frames and not self.cache.obstacle:
            sample["frames"] = self._read(window)
        if self.with_video and "video" not in sample:
            sample["video"] = self._read(window)
        if (place := sample["cached"].place) and place.opening:
            sample["opening"] = self.cache.read_opening(place.opening)
            if sample["opening"] is None:  # as an array it stays on the host, where it is preprocessed
                frames = sample["video"] if "video" in sample else self._read(window)
                sample["opening"] = frames[0].numpy()
        return sample

    def collate(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = collate_paired(partial(collate_masked, super().collate), samples)
        return batch

    def texts(self, row: int) -> Sequence[str]:
        return self.dataset.captions(row)

    def is_complete(self, row: int) -> bool:
        has_openings = next(self._missing_openings(row), None) is None
        return has_openings and super().is_complete(row) and not self._missing_captions(row)

    def missing(self, row: int) -> Iterator[Mapping[str, Any]]:
        yield from super().missing(row)
        for place, window in self._missing_openings(row):
            first = window._replace(bucket=window.bucket._replace(frames=1))
            yield {"opening": (place, self._decode(first)[0])}
        yield {"captions": self._missing_captions(row)}

    def describe(self) -> str:
        kept = f"text alone, since {self.cache.obstacle}" if self.cache.obstacle else "latents and text"
        flips = ", each clip as it is and flipped" if self.dataset.flip and not self.cache.obstacle else ""
        size = f"about {_amount(self._estimate())} when full"
        by_window = not (self.cache.obstacle or isinstance(self.cache.layout, ByFrame))
        if by_window and self.dataset.window_stride == 1:
            size += ", since a window may start at any frame (data.dataset.window_stride has fewer)"
        return f"it keeps {kept}{flips}; {size}"

    def _needs_file(self, row: int) -> bool:
        return self.with_frames or self.with_video or super()._needs_file(row)

    def _estimate(self) -> float:
        """The full cache's size in bytes, from a sample of the rows."""
        frame_bytes, text_bytes = self.entry_bytes()
        rows = np.random.default_rng(0).choice(len(self), min(len(self), ESTIMATE_ROWS), False).tolist()
        captions = {caption for row in rows for caption in self.dataset.captions(row)}
        texts = sum(on_disk(text_bytes(caption)) for caption in captions) / len(rows)
        pixels = math.prod(self.dataset.sizes[0])
        total, tried, present = 0.0, 0, 0
        while tried < len(rows) and present < ESTIMATE_FILES:
            row, tried = rows[tried], tried + 1
            with suppress(Unusable):  # training names such rows when it meets them
                file, signature = self.dataset.locate(row)
                present += 1
                info = self._info(file, signature)
                entries: Counter[str] = Counter()
                for window in self._windows(row, file, signature, info):
                    frames, _, *size = window.bucket
                    key = self.cache.place(Facts(signature, "", info), window, "").key
                    entries[key] += (
                        self.cache.layout.latent_frames(frames) * frame_bytes * math.prod(size) // pixels
                    )
                total += sum(map(on_disk, entries.values())) + BLOCK * (not self.cache.obstacle) + texts
        is_doubled = self.cache.opening_use and self.cache.opening_use.is_padded  # by a mean without variance
        return total / tried * len(self) * (1.5 if is_doubled else 1)

    def _missing_openings(self, row: int) -> Iterator[tuple[Place, Window]]:
        if self.cache.obstacle or self.cache.opening_use is None:
            return
        file, signature = self.dataset.locate(row)
        info = self.dataset.usable_part(row, self._info(file, signature), self._info)
        windows = ByWindow().cover(self.dataset.buckets_for(row, info), info, self.dataset.starts)
        for window in self._framed(row, windows):
            place, _ = self._place(window)
            if place.opening and self.cache.read_opening(place.opening) is None:
                yield place, window

    def _missing_captions(self, row: int) -> list[str]:
        return [caption for caption in self.dataset.captions(row) if self.cache.read_text(caption) is None]

    def _windows(self, row: int, file: MediaFile, signature: str, info: MediaInfo) -> Iterator[Window]:
        usable = self.dataset.usable_part(row, info, self._info)
        buckets = self.dataset.buckets_for(row, usable)
        self.dataset.find_mask(row, info, self.dataset.info)  # training leaves out a row whose mask is bad
        if not self.cache.obstacle:
            yield from self._framed(row, self.cache.layout.cover(buckets, usable, self.dataset.starts))

    def _framed(self, row: int, windows: Iterable[tuple[Bucket, int]]) -> Iterator[Window]:
        """Each shape and start, in each of the row's files and in every framing."""
        for found, crop, (bucket, first) in product(self._files(row), self.dataset.fixed_crops(), windows):
            yield Window(*found, bucket, first, crop)


def _of_version(found: T, file: MediaFile, signature: str) -> T:
    """What was read from an object's new version must not get the old one's entries."""
    if file.is_replaced(signature):
        raise Unfit("replaced")
    return found


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.2f} MB"
