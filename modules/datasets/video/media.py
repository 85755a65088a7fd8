"""Videos and images with captions, from any layout."""

import copy
import logging
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from ....utils.config.schema import as_sources
from ....utils.errors import UserError
from ....utils.interfaces.data import Bucket, Pool
from ....utils.media.types import MediaInfo
from ....utils.registry import DATASETS
from ....utils.storage.paths import Storage
from ..synthetic import moving_shapes, placed_shapes
from ..synthetic.sample_sets import write_for_all
from .bucketing import longest_filled, nearest_size
from .clips import Clips, CropMode
from .measures import Measures
from .sources import (
    Defaults,
    Rows,
    read_declared_test,
    read_held_out,
    read_source,
    read_training,
    stray_masks,
)

log = logging.getLogger(__name__)

SampleSet = Literal["moving_shapes", "placed_shapes"]
_WRITERS = {"moving_shapes": moving_shapes.write_sample_set, "placed_shapes": placed_shapes.write_sample_set}


@DATASETS.register_class()
class MediaDataset(Clips):
    """The clips of `data.path`, with its splits and its pools.

    Args:
        crop: scale to cover and cut at the centre or at random, or stretch to the size.
        flip: mirror half of the samples.
        sample_set: what to write into the run folder and train on, if there is no `data.path`.
        window_stride: a window starts at a multiple of this many frames, so that fewer need caching.
            `auto` is one second, or what a resumed run had.
    """

    scored_rows = 0  # how many validation rows its task's score needs to mean something

    def __init__(
        self,
        data: Any,
        run_dir: Path,
        world: Any,
        crop: CropMode = "center",
        flip: bool = False,
        sample_set: SampleSet | None = None,
        window_stride: PositiveInt | Literal["auto"] = 1,
    ) -> None:
        self.window_stride = window_stride
        self._data, self._run_dir, self._world = data, run_dir, world
        self._storage = Storage.of(data, world)
        if (paths := data.path) is None:
            if sample_set is None:
                raise UserError("data.path: is not set. Give a folder or a listing of captioned files")
            paths = str(write_for_all(_WRITERS[sample_set], run_dir, world))
        val_fraction = 0.0 if data.val_path else data.val_fraction
        rows, self._validation = read_training(
            paths, self._storage, val_fraction, self.scored_rows, Defaults.of(data)
        )
        self._use(rows, crop, flip)
        self._repeats = rows.repeats()
        images = sum(part.listing.is_image[part.rows].sum() for part in rows.parts)
        if images and all(bucket.frames > 1 for bucket in self.buckets):
            log.warning(
                "%s images are left out, since data.frame_lens has no 1, nor has data.shorter_frame_lens",
                f"{images:,}",
            )

    def _use(self, rows: Rows, crop: CropMode, flip: bool) -> None:
        super().__init__(rows, self._data, crop, flip)
        self._size_index: np.ndarray | None = None
        self._durations: np.ndarray | None = None
        self._repeats = None  # held-out rows count once
        self._pools: dict[Bucket | bool, list[Pool]] = {}

    def held_out(self, split: Literal["val", "test"]) -> "MediaDataset | None":
        """The rows of `data.val_path` or `data.test_path`, or else those that `data.path` holds back."""
        defaults = Defaults.of(self._data)
        if paths := self._data[f"{split}_path"]:
            rows = read_held_out(paths, split, self.rows, self._storage, defaults)
        else:
            rows = (
                self._validation if split == "val" else read_declared_test(self.rows, self._storage, defaults)
            )
        if not len(rows):
            return None
        other = copy.copy(self)
        other._use(rows, self.crop, self.flip)
        other._measure()
        return other

    def fingerprint(self) -> str:
        return self.rows.fingerprint

    def repeated_draws(self) -> int:
        return 0 if self._repeats is None else int((self._repeats - 1).sum())

    def reading_changes(self) -> list[str]:
        listings = (part.listing for part in self.rows.parts)
        return [f"{listing.path}: {how}" for listing in listings for how in listing.differences]

    def describe(self) -> str:
        """How many rows have each length, in the slots that have several."""
        lines = []
        for slot in (slot for slot in self.slots if len(self.lengths(slot)) > 1):
            counts = Counter[int]()
            for pool in self.pools(slot):
                counts[pool.bucket.frames] += len(
                    pool.rows if self._repeats is None else np.unique(pool.rows)
                )
            parts = [f"{count:,} at {frames}" for frames, count in reversed(counts.items()) if count]
            parts += [f"{len(self) - counts.total():,} too short for any"] * (counts.total() < len(self))
            lines.append(f"Rows by frames, in the slot of {slot}: {', '.join(parts)}")
        return "\n".join(lines)

    def stray_files(self) -> dict[str, str]:
        """The sources are read whole, since a mask may belong to a row of any split."""
        return stray_masks(
            read_source(source, f"data.{key}", None, self._storage)
            for key in ("path", "val_path", "test_path")
            for source in as_sources(self._data[key] or [])
            if source.masks
        )

    def size_of(self, row: int, info: MediaInfo) -> tuple[int, int]:
        if self._size_index is None:
            return super().size_of(row, info)
        return self.sizes[int(self._size_index[row])]

    def pools(self, bucket: Bucket) -> list[Pool]:
        """One pool for each length and size, or with weights, for each of those and source. A collective."""
        if len(self.lengths(bucket)) > 1:
            if bucket not in self._pools:
                self._pools[bucket] = self._make_pools(bucket)
            return self._pools[bucket]
        if (kind := bucket.frames > 1) not in self._pools:  # such slots share their rows
            self._pools[kind] = self._make_pools(bucket)
        return [
            pool._replace(bucket=pool.bucket._replace(frames=bucket.frames, fps=bucket.fps))
            for pool in self._pools[kind]
        ]

    def _make_pools(self, slot: Bucket) -> list[Pool]:
        self._measure()
        by_source, longest = [], self._longest(slot)
        for start, part in zip(self.rows.starts, self.rows.parts, strict=False):
            rows = np.arange(start, start + len(part.rows), dtype=np.int32)
            rows = rows[self.suits(part.listing.is_image[part.rows], slot)]
            rows = rows if longest is None else rows[longest[rows] > 0]
            rows = rows if self._repeats is None else np.repeat(rows, self._repeats[rows])
            by_source.append((rows, part.source.weight))
        if len(by_source) > 1 and all(weight is None for _, weight in by_source):
            by_source = [(np.concatenate([rows for rows, _ in by_source]), None)]
        pools = []
        for frames, (index, size), (rows, weight) in product(
            self.lengths(slot), enumerate(self.sizes), by_source
        ):
            own = rows if self._size_index is None else rows[self._size_index[rows] == index]
            own = own if longest is None else own[longest[own] == frames]
            share = (weight or 1.0) * (len(own) / max(1, len(rows)))
            pools.append(Pool(Bucket(frames, slot.fps, *size), own, share))
        return pools

    def _longest(self, slot: Bucket) -> np.ndarray | None:
        """Each row's frame count in a slot that has several, or 0 if it is too short for all."""
        if self._durations is None or len(lengths := self.lengths(slot)) == 1:
            return None
        longest = longest_filled(self._durations, lengths, slot.fps)
        return longest if longest.any() else longest + lengths[0]  # loading them tells the user why

    def _measure(self) -> None:
        """Sort the rows by shape and length. Training rows wait until asked for: `evaluate` needs none."""
        workers, timeout = self._data.num_workers, self._data.timeout
        measures = Measures(self.rows, self.findings, self._run_dir, workers, timeout, self._world)
        if len(self.sizes) > 1 and self._size_index is None:
            self._size_index = nearest_size(measures.shapes(), self.sizes)
        if self._durations is None and any(len(self.lengths(slot)) > 1 for slot in self.slots):
            self._durations = measures.durations()
