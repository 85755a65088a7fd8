"""Samples with a reference frame, and with the view of it that CLIP's image tower takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ...utils.errors import UserError
from ...utils.interfaces.data import Bucket
from ...utils.registry import DATASETS
from ..datasets.video.clips import CropMode
from ..datasets.video.media import MediaDataset
from ..pretrained.vision import CLIP_MEAN, CLIP_STD, HALF, normalise

Size = tuple[PositiveInt, PositiveInt]
Mean = tuple[float, float, float]
Deviation = tuple[PositiveFloat, PositiveFloat, PositiveFloat]

CLIP_SIZE = (224, 224)


@dataclass(frozen=True)
class View:
    """Scales to cover `size` (width, height), crops the centre, and normalises. By default, to [-1, 1]."""

    size: Size
    mean: Mean = HALF
    std: Deviation = HALF

    def __call__(self, pictures: Image.Image | list[Image.Image]) -> Tensor:
        """`[3, height, width]` for one picture, and `[frames, 3, height, width]` for a list."""
        if not isinstance(pictures, Image.Image):
            return torch.stack([self(picture) for picture in pictures])
        pixels = torch.from_numpy(np.array(ImageOps.fit(pictures.convert("RGB"), self.size))) / 255
        return normalise(pixels.permute(2, 0, 1), self.mean, self.std).contiguous()


@DATASETS.register_class()
class ReferenceDataset(MediaDataset):
    """`MediaDataset` for tasks that condition on a picture. Its samples have two more float tensors:
    `ref_frame`, `[3, height, width]` in [-1, 1], and `vit_frame`, the same frame as CLIP takes it.

    Args:
        frame: which of a clip's frames is the reference.
        vit_resolution, vit_mean, vit_std: the size and the normalisation of `vit_frame`.
    """

    def __init__(
        self,
        data: Any,
        run_dir: Path,
        world: Any,
        crop: CropMode = "center",
        flip: bool = False,
        frame: Literal["first", "middle"] = "middle",
        vit_resolution: Size = CLIP_SIZE,
        vit_mean: Mean = CLIP_MEAN,
        vit_std: Deviation = CLIP_STD,
    ) -> None:
        if data.cache:
            raise UserError("data.cache: keeps no pixels, which reference frames need; set data.cache=false")
        super().__init__(data, run_dir, world, crop, flip)
        self._frame, self._clip_view = frame, View(vit_resolution, vit_mean, vit_std)

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> dict[str, Any]:
        sample = super().load(row, bucket, rng)
        index = 0 if self._frame == "first" else bucket.frames // 2
        picture = Image.fromarray(sample["video"][index].numpy())
        return sample | {"ref_frame": View(picture.size)(picture), "vit_frame": self._clip_view(picture)}
