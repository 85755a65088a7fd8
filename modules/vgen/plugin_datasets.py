"""Data sets written for VGen: one object per clip shape, indexed like a list."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...utils.arguments import named_parameters, takes_any_name
from ...utils.caption_prefix import with_caption_prefix
from ...utils.config import Config
from ...utils.errors import Unfit, Unreadable, UserError
from ...utils.interfaces.base import implements
from ...utils.interfaces.data import Bucket, Dataset, Pool, is_indexed, pools_of, slot_buckets
from ...utils.registry import DATASETS
from ..datasets.video.clips import Clips
from ..datasets.video.masks import collate_masked
from ..pretrained.vision import CLIP_MEAN, CLIP_STD
from .reference_frames import CLIP_SIZE, Deviation, Mean, Size, View

log = logging.getLogger(__name__)


@DATASETS.register_class()
class VGenDataset(Dataset):
    """Joins data sets whose items are `(ref_frame, vit_frame, video, caption, key)`.

    Such a class, given directly as `data.dataset`, becomes the `video` of one of these.

    Args:
        video, image: `DATASETS` specs, of that kind or of ours. One-frame slots read `image` if there is one.
        reference_frames: keep `ref_frame` and `vit_frame` in the batches.
        vit_resolution, vit_mean, vit_std: what the `vit_transforms` that they are given does.
    """

    applied_keys = ("caption_prefix",)  # part by part, since those of ours apply it themselves

    def __init__(
        self,
        data: Any,
        run_dir: Path,
        world: Any,
        video: dict[str, Any] | None = None,
        image: dict[str, Any] | None = None,
        reference_frames: bool = False,
        vit_resolution: Size = CLIP_SIZE,
        vit_mean: Mean = CLIP_MEAN,
        vit_std: Deviation = CLIP_STD,
    ) -> None:
        for key in ("val_path", "test_path", "aspect_buckets"):
            if data[key]:
                raise UserError(f"data.{key}: does not work with a data set written for VGen")
        if data.val_fraction not in (0, "auto"):
            raise UserError("data.val_fraction: no rows of a data set written for VGen can be held out")
        data, view = Config(data | {"val_fraction": 0}), View(vit_resolution, vit_mean, vit_std)

        is_image = {bucket: bucket.frames == 1 and image is not None for bucket in slot_buckets(data)}
        self._parts: list[Dataset] = []  # their rows are numbered one part after the other
        self._part_of: dict[Bucket, int] = {}  # an autoencoder's fit adds shorter clips, from part 0
        for kind, spec in ((False, video), (True, image)):
            if not (buckets := [bucket for bucket in is_image if is_image[bucket] == kind]):
                continue
            if spec is None:
                raise UserError(f"data.dataset.video: is needed for the bucket of {buckets[0]}")
            self._part_of |= dict.fromkeys(buckets, len(self._parts))
            if isinstance(target := DATASETS.target(spec), type) and not is_indexed(target):
                built = DATASETS.build_offering(spec, data=data, run_dir=run_dir, world=world)
                self._parts.append(Dataset.adapt(built))
            else:
                self._parts.append(_PerBucket(spec, buckets, kind, view, reference_frames))
        self._parts = [with_caption_prefix(part, data.caption_prefix) for part in self._parts]
        self._starts = np.cumsum([0, *map(len, self._parts)]).tolist()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def pools(self, bucket: Bucket) -> list[Pool]:
        part = self._part_of.get(bucket, 0)
        pools = pools_of(self._parts[part], bucket)
        return [pool._replace(rows=np.asarray(pool.rows) + self._starts[part]) for pool in pools]

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> Any:
        part = self._part_of.get(bucket, 0)
        return self._parts[part].load(row - self._starts[part], bucket, rng)

    def expect_rows(self, rows: Iterable[int]) -> None:
        for row in rows if any(implements(part.expect_rows) for part in self._parts) else ():
            part = int(row >= self._starts[1])
            self._parts[part].expect_rows([row - self._starts[part]])

    def collate(self, samples: list[Any]) -> Any:
        has_masks = any(isinstance(part, Clips) and part.has_masks for part in self._parts)
        return collate_masked(super().collate, samples) if has_masks else super().collate(samples)

    def stray_files(self) -> dict[str, str]:
        return {name: reason for part in self._parts for name, reason in part.stray_files().items()}

    def name(self, row: int) -> str:
        part = int(row >= self._starts[1])
        return self._parts[part].name(row - self._starts[part])

    def fingerprint(self) -> str:
        return " ".join(str(p.fingerprint() if implements(p.fingerprint) else len(p)) for p in self._parts)

    def close(self) -> None:
        for part in self._parts:
            part.close()


class _PerBucket(Dataset):
    """One plugin, built for each bucket with the arguments that VGen passes.

    Its random draws repeat, since the loader seeds the global generators for each micro-batch.
    """

    def __init__(
        self, spec: dict[str, Any], buckets: list[Bucket], is_image: bool, view: View, references: bool
    ) -> None:
        self._spec, self._is_image, self._view = spec, is_image, view
        self._type, self._references = spec["type"], references
        self._items: dict[Bucket, Any] = {}
        self._length = max(len(self._items_of(bucket)) for bucket in buckets)
        if overruled := {k for b in buckets for k, v in self._arguments(b).items() if spec.get(k, v) != v}:
            log.warning("%s takes %s from the slots, not its spec", self._type, ", ".join(sorted(overruled)))

    def _arguments(self, bucket: Bucket) -> dict[str, Any]:
        target, view = DATASETS.target(self._spec), self._view
        size, fps = (bucket.width, bucket.height), bucket.fps
        timing = {"max_frames": bucket.frames, "sample_fps": int(fps) if fps.is_integer() else fps}
        framing = {"resolution": list(size), "vit_resolution": list(view.size)}
        offered: dict[str, Any] = {"transforms": View(size), "vit_transforms": view, **framing, **timing}
        unnamed = offered.keys() - (timing if self._is_image else ()) if takes_any_name(target) else ()
        return {key: offered[key] for key in offered if key in (*unnamed, *named_parameters(target))}

    def _items_of(self, bucket: Bucket) -> Any:
        if bucket not in self._items:
            self._items[bucket] = DATASETS.build(self._spec, **self._arguments(bucket))
        return self._items[bucket]

    def __len__(self) -> int:
        return self._length

    def name(self, row: int) -> str:
        return f"item {row} of {self._type}"

    def pools(self, bucket: Bucket) -> list[Pool]:
        return [Pool(bucket, range(len(self._items_of(bucket))), 1.0)]

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> dict[str, Any]:
        item = self._items_of(bucket)[row]
        if not isinstance(item, tuple | list) or len(item) != 5:
            raise UserError(f"{self.name(row)}: should be (ref_frame, vit_frame, video, caption, key)")
        ref_frame, vit_frame, video, caption, key = item
        video, shape = torch.as_tensor(video), [bucket.frames, 3, bucket.height, bucket.width]
        # VGen's data sets give zeros for what they could not read. No 8-bit pixel maps to exactly 0.
        if not video.any() and "" in (caption, key):
            raise Unreadable("blank", f"the data set gave zeros for '{key}'" if key else "it is all zeros")
        if list(video.shape) != shape or not video.is_floating_point():
            raise UserError(
                f"{self.name(row)}: its video should be floats in [-1, 1] of the shape {shape}, "
                f"got {video.dtype} of the shape {list(video.shape)}"
            )
        if video[0].any() and not video[-1].any():
            raise Unfit("too short", f"'{key}' is padded with zeros")
        frames = ((video.float() + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
        sample = {"video": frames, "caption": str(caption), "fps": np.float32(bucket.fps)}
        return sample | {"ref_frame": ref_frame, "vit_frame": vit_frame} if self._references else sample
