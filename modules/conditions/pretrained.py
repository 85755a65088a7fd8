"""Conditions that a published network computes."""

import math

import torch.nn.functional as F
from torch import Tensor

from ...utils.interfaces.conditions import Condition
from ...utils.interfaces.data import Bucket
from ...utils.registry import CONDITION
from ..pretrained.feature_extractors import Clip, FeatureExtractor
from . import files


@CONDITION.register_class("style")
class Style(Clip, Condition):
    """CLIP's embedding of the reference frame: the middle one in training, and a picture when sampling.

    Args:
        pretrained: a CLIP model's hub name or transformers folder.
    """

    is_vector = True

    def __init__(self, pretrained: str = "openai/clip-vit-base-patch32") -> None:
        super().__init__("conditions.style.pretrained", pretrained)
        self.channels = self.dim

    def forward(self, pixels: Tensor) -> Tensor:
        return self.frames(pixels[:, :, pixels.shape[2] // 2, None])[:, 0] * math.sqrt(self.dim)

    def read(self, file: files.File, bucket: Bucket) -> Tensor:
        return files.read_still(file, bucket)


@CONDITION.register_class("depth")
class Depth(FeatureExtractor, Condition):
    """Each frame's depth, scaled to lie from -1 to 1 over the whole clip.

    Args:
        pretrained: the hub name or folder of a depth model of transformers, such as Depth Anything or DPT.
    """

    purpose = "a depth estimation model"
    table = "MODEL_FOR_DEPTH_ESTIMATION_MAPPING"
    channels = 1

    def __init__(self, pretrained: str) -> None:
        super().__init__("conditions.depth.pretrained", pretrained)

    def forward(self, pixels: Tensor) -> Tensor:
        depth = self.each_frame(lambda x: self.network(pixel_values=x).predicted_depth, pixels, crop=False)
        depth = F.interpolate(depth, pixels.shape[3:], mode="bilinear", antialias=True)[:, None]
        low, high = depth.amin(dim=(2, 3, 4), keepdim=True), depth.amax(dim=(2, 3, 4), keepdim=True)
        return 2 * (depth - low) / (high - low).clamp(min=1e-12) - 1
