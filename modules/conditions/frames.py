"""Image to video."""

import torch
from torch import Tensor

from ...utils.interfaces.conditions import Condition
from ...utils.interfaces.data import Bucket
from ...utils.registry import CONDITION
from . import files


@CONDITION.register_class("first_frame")
class FirstFrame(Condition):
    """The clip starts with a given picture. It is read from the latents, so the cache serves it."""

    on_latents = True
    min_frames = 2

    def __init__(self, latent_channels: int) -> None:
        self.channels = 2 * latent_channels + 1

    def __call__(self, latents: Tensor) -> Tensor:
        """Every frame sees the picture. The first sees it twice, and a mark."""
        picture = latents[:, :, :1].expand_as(latents)
        mark = torch.zeros_like(latents[:, :1])
        mark[:, :, 0] = 1
        return torch.cat([picture, picture * mark, mark], dim=1)

    def read(self, file: files.File, bucket: Bucket) -> Tensor:
        return files.read_still(file, bucket).expand(bucket.frames, -1, -1, -1)
