"""Videos and images with captions, from any layout."""

import copy
import logging
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from ....utils.errors import UserError
from ....utils.interfaces.data import Bucket, Pool
from ....utils.media.types import MediaInfo
from ....utils.registry import DATASETS
from ..synthetic import moving_shapes, placed_shapes
from .aspects import nearest_size, row_shapes
from .clips import Clips, CropMode
from .sources import Rows, read_declared_test, read_held_out, read_training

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
        if (paths := data.path) is None:
            if sample_set is None:
                raise UserError("data.path: is not set. Give a folder or a listing of captioned files")
            paths = str(world.on_main(lambda: _WRITERS[sample_set](run_dir / "sample_data")))
        rows, self._validation = read_training(
            paths, 0.0 if data.val_path else data.val_fraction, self.scored_rows
        )
        self._use(rows, crop, flip)
        if 1 not in data.frame_lens and (images := sum(p.listing.is_image[p.rows].sum() for p in rows.parts)):
            log.warning("%s images are left out, since data.frame_lens has no 1", f"{images:,}")

    def _use(self, rows: Rows, crop: CropMode, flip: bool) -> None:
        super().__init__(rows, self._data, crop, flip)
        self._size_index: np.ndarray | None = None
        self._pools: dict[bool, list[Pool]] = {}  # for clips, and for single frames

    def held_out(self, split: Literal["val", "test"]) -> "MediaDataset | None":
        """The rows of `data.val_path` or `data.test_path`, or else those that `data.path` holds back."""
        if paths := self._data[f"{split}_path"]:
            rows = read_held_out(paths, split, self.rows)
        else:
            rows = self._validation if split == "val" else read_declared_test(self.rows)
        if not len(rows):
            return None
        other = copy.copy(self)
        other._use(rows, self.crop, self.flip)
        other._measure()
        return other

    def fingerprint(self) -> str:
        return self.rows.fingerprint

    def size_of(self, row: int, info: MediaInfo) -> tuple[int, int]:
        if self._size_index is None:
            return super().size_of(row, info)
        return self.sizes[int(self._size_index[row])]

    def pools(self, bucket: Bucket) -> list[Pool]:
        """One pool for each size, or with weights, for each size and source. A collective."""
        if (kind := bucket.frames > 1) not in self._pools:
            self._pools[kind] = self._make_pools(bucket)
        return [
            pool._replace(bucket=pool.bucket._replace(frames=bucket.frames, fps=bucket.fps))
            for pool in self._pools[kind]
        ]

    def _make_pools(self, bucket: Bucket) -> list[Pool]:
        self._measure()
        by_source = []
        for start, part in zip(self.rows.starts, self.rows.parts, strict=False):
            rows = np.arange(start, start + len(part.rows), dtype=np.int32)
            by_source.append((rows[self.suits(part.listing.is_image[part.rows], bucket)], part.source.weight))
        if len(by_source) > 1 and all(weight is None for _, weight in by_source):
            by_source = [(np.concatenate([rows for rows, _ in by_source]), None)]
        pools = []
        for index, (width, height) in enumerate(self.sizes):
            for rows, weight in by_source:
                sized = rows if self._size_index is None else rows[self._size_index[rows] == index]
                share = (weight or 1.0) * (len(sized) / max(1, len(rows)))
                pools.append(Pool(bucket._replace(width=width, height=height), sized, share))
        return pools

    def _measure(self) -> None:
        """Sort the rows by shape. The training rows wait until asked for, since `evaluate` needs none."""
        if len(self.sizes) > 1 and self._size_index is None:
            workers, timeout = self._data.num_workers, self._data.timeout
            shapes = row_shapes(self.rows, self.findings, self._run_dir, workers, timeout, self._world)
            self._size_index = nearest_size(shapes, self.sizes)
