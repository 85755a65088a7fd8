"""Pictures with all their captions, from any layout. A video stands for its middle frame."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....utils.config.schema import as_sources
from ....utils.errors import UserError
from ....utils.interfaces.data import Bucket
from ....utils.media.decoder import Decoder
from ....utils.media.types import Crop, MediaFile, MediaInfo
from ....utils.registry import DATASETS
from .clips import CropMode, Measure, Window
from .media import MediaDataset, SampleSet


def read_middle(decoder: Decoder, file: MediaFile, info: MediaInfo, bucket: Bucket, crop: Crop) -> Tensor:
    """uint8 `[height, width, 3]`."""
    frames = decoder.read(file, 1, bucket.fps, info.duration / 2, (bucket.width, bucket.height), crop)
    return torch.from_numpy(frames[0])


def by_key(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for sample in samples for key in sample)
    return {key: [sample[key] for sample in samples if key in sample] for key in keys}


@DATASETS.register_class()
class CaptionDataset(MediaDataset):
    """A batch has lists of `image` (uint8 `[height, width, 3]`), `caption` and `references`.

    Args:
        crop: stretch to the size, or scale to cover it and cut at the centre or at random.
        flip: mirror half of the training samples.
        sample_set: what to write into the run folder and train on, if there is no `data.path`.
    """

    applied_keys = ("caption_prefix",)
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
        if any(
            s.masks for paths in (data.path, data.val_path, data.test_path) for s in as_sources(paths or [])
        ):
            raise UserError("data.dataset: CaptionDataset has no use for loss masks. Remove 'masks'")
        super().__init__(data, run_dir, world, crop, flip, sample_set)

    def held_out(self, split: Any) -> MediaDataset | None:
        """Framed as `predict` frames a picture."""
        if other := super().held_out(split):
            other.flip, other.crop = False, "center" if self.crop == "random" else self.crop
        return other

    def draw(self, row: int, bucket: Bucket, rng: np.random.Generator, probe: Measure) -> tuple[Window, str]:
        window, caption = super().draw(row, bucket, rng, probe)
        return window._replace(first=0), caption  # every draw gives the same frame

    def decode(self, window: Window) -> Tensor:
        info = self.info(window.file, window.signature)
        return read_middle(self.decoder, window.file, info, window.bucket, window.crop)[None]

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> dict[str, Any]:
        window, caption = self.draw(row, bucket, rng, self.info)
        return {"image": self.read(window)[0].clone(), "caption": caption, "references": self.captions(row)}

    def collate(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return by_key(samples) | {"image": torch.stack([sample["image"] for sample in samples])}
