"""Videos and images with captions, from any layout."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import NotDownloaded, Unfit, Unreadable, UserError
from ...utils.interfaces.data import Bucket, Pool
from ...utils.media.decoder import Decoder
from ...utils.media.types import Crop, MediaFile, MediaInfo
from ...utils.memo import Memo
from ...utils.registry import DATASETS
from .aspects import nearest_size, row_shapes
from .findings import Finding, Findings
from .moving_shapes import write_sample_set
from .sources import Rows, read_declared_test, read_split, read_training

REMEMBERED_FILES = 65536
REMEMBERED_BYTES = 32 * 2**20  # a small set of small clips is decoded only once


class Window(NamedTuple):
    """The frames of one sample: `bucket.frames` of them, from number `first` on the file's 1/fps grid."""

    file: MediaFile
    signature: str
    bucket: Bucket
    first: int
    crop: Crop


@DATASETS.register_class()
class MediaDataset:
    """A sample is `video` (uint8 `[frames, height, width, 3]`), `caption` and `fps`.

    Args:
        crop: scale to cover and cut at the centre or at random, or stretch to the size.
        flip: mirror half of the samples.
        sample_set: what to write into the run folder and train on, if there is no `data.path`.
    """

    def __init__(
        self,
        data: Any,
        run_dir: Path,
        world: Any,
        crop: Literal["center", "random", "stretch"] = "center",
        flip: bool = False,
        sample_set: Literal["moving_shapes"] | None = None,
    ) -> None:
        self.crop, self.flip, self.backend = crop, flip, data.backend
        self.decoder = Decoder(data.backend, data.timeout)
        self._data, self._run_dir, self._world = data, run_dir, world
        self._sizes = list(dict.fromkeys(map(tuple, [data.resolution, *data.aspect_buckets])))
        self._probed: Memo[str, Finding] = Memo(REMEMBERED_FILES)
        self._decoded: Memo[Window, Tensor] = Memo(REMEMBERED_BYTES)

        self._paths = data.path
        if self._paths is None and sample_set is None:
            raise UserError("data.path: is not set. Give a folder or a listing of captioned clips")
        if self._paths is None:
            self._paths = str(world.on_main(lambda: write_sample_set(run_dir / "sample_data")))
        rows, self._validation = read_training(self._paths, 0.0 if data.val_path else data.val_fraction)
        self._use(rows)

    def _use(self, rows: Rows) -> None:
        self.rows = rows
        self._findings = Findings(part.listing.path for part in rows.parts)
        self._has_image_set = any(part.listing.is_image.all() for part in rows.parts)
        self._size_of: np.ndarray | None = None
        if len(self._sizes) > 1:
            workers, timeout = self._data.num_workers, self._data.timeout
            shapes = row_shapes(rows, self._findings, self._run_dir, workers, timeout, self._world)
            self._size_of = nearest_size(shapes, self._sizes)

    def held_out(self, split: Literal["val", "test"]) -> "MediaDataset | None":
        """The rows of `data.val_path` or `data.test_path`, or else those that `data.path` holds back."""
        if paths := self._data[f"{split}_path"]:
            rows = Rows(read_split(paths, f"data.{split}_path", split))
        elif split == "val":
            rows = self._validation
        else:
            rows = read_declared_test(self._paths, self.rows)
        if not len(rows):
            return None
        other = copy.copy(self)
        other._use(rows)
        return other

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, row: int) -> str:
        listing, number = self.rows[row]
        return str(listing.file(number))

    def captions(self, row: int) -> list[str]:
        listing, number = self.rows[row]
        return listing.captions(number)

    def fingerprint(self) -> str:
        return self.rows.fingerprint()

    def close(self) -> None:
        self.decoder.close()

    def pools(self, bucket: Bucket) -> list[Pool]:
        """One pool for each size, or with weights, for each size and source."""
        by_source = [
            (
                start
                + np.flatnonzero(self._suits(part.listing.is_image[part.rows], bucket)).astype(np.int32),
                part.weight,
            )
            for start, part in zip(self.rows.starts, self.rows.parts, strict=False)
        ]
        if all(weight is None for _, weight in by_source):
            by_source = [(np.concatenate([rows for rows, _ in by_source]), None)]
        pools = []
        for index, (width, height) in enumerate(self._sizes):
            for rows, weight in by_source:
                sized = rows if self._size_of is None else rows[self._size_of[rows] == index]
                share = (weight or 1.0) * (len(sized) / max(1, len(rows)))
                pools.append(Pool(bucket._replace(width=width, height=height), sized, share))
        return pools

    def takes(self, row: int, bucket: Bucket) -> bool:
        """Whether the row is in this bucket's pools. It may still be too short."""
        listing, number = self.rows[row]
        size = self._sizes[0 if self._size_of is None else self._size_of[row]]
        return size == (bucket.width, bucket.height) and bool(self._suits(listing.is_image[number], bucket))

    def _suits(self, is_image: Any, bucket: Bucket) -> Any:
        """Clips come from videos. Frames come from any row, or from images if a source is all images."""
        return ~is_image if bucket.frames > 1 else is_image | (not self._has_image_set)

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> dict[str, Any]:
        file, signature = self.locate(row)
        window, caption = self.draw(row, file, signature, self.info(file, signature), bucket, rng)
        return {"video": self.read(window), "caption": caption, "fps": np.float32(bucket.fps)}

    def locate(self, row: int) -> tuple[MediaFile, str]:
        """The row's file and its signature. This does not open it."""
        listing, number = self.rows[row]
        file = listing.file(number)
        try:
            signature = file.signature()
        except Unreadable as error:
            if listing.partial and error.kind == "missing":
                raise NotDownloaded(error.kind, error.detail) from None
            raise
        if not listing.captions(number):
            raise Unreadable("no caption")
        return file, signature

    def info(self, file: MediaFile, signature: str) -> MediaInfo:
        found = self._probed.get(signature) or self._findings.get(signature)
        if found is None:
            try:
                found = self.decoder.probe(file)
            except Unreadable as error:
                found = Unreadable(error.kind, error.detail)  # without the traceback, which holds memory
            self._probed.put(signature, found)
        if isinstance(found, Unreadable):
            raise Unreadable(found.kind, found.detail)
        return found

    def draw(
        self,
        row: int,
        file: MediaFile,
        signature: str,
        info: MediaInfo,
        bucket: Bucket,
        rng: np.random.Generator,
    ) -> tuple[Window, str]:
        """Choose the time window, the crop, the flip and the caption."""
        if not (starts := info.windows(bucket.frames, bucket.fps)):
            raise too_short(info, bucket)
        when, x, y, mirror, which = rng.random(5).tolist()
        crop = Crop(x=x, y=y) if self.crop == "random" else self.fixed_crops()[0]
        window = Window(
            file, signature, bucket, int(when * starts), replace(crop, flip=self.flip and mirror < 0.5)
        )
        captions = self.captions(row)
        return window, captions[int(which * len(captions))]

    def fixed_crops(self) -> list[Crop]:
        """Every way in which a clip is framed, unless the crop is random."""
        mode: Literal["cover", "stretch"] = "stretch" if self.crop == "stretch" else "cover"
        return [Crop(mode, flip=flip) for flip in (False, True)[: 1 + self.flip]]

    def read(self, window: Window) -> Tensor:
        if (known := self._decoded.get(window)) is not None:
            return known
        file, _, (frames, fps, width, height), first, crop = window
        clip = torch.from_numpy(self.decoder.read(file, frames, fps, first / fps, (width, height), crop))
        return self._decoded.put(window, clip, clip.nbytes + 1024)


def too_short(info: MediaInfo, bucket: Bucket) -> Unfit:
    needed = (bucket.frames - 1) / bucket.fps
    return Unfit(
        "too short",
        f"it lasts {info.duration:.3g} s, "
        f"and {bucket.frames} frames at {bucket.fps:g} fps need more than {needed:.3g} s",
    )
