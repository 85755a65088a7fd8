"""Conditions on outline and on movement, which need no network."""

import torch
from einops import rearrange
from pydantic import PositiveFloat
from torch import Tensor

from ...utils.interfaces.conditions import Condition
from ...utils.registry import CONDITION
from ..filters import gradients, optical_flow


@CONDITION.register_class("edges")
class Edges(Condition):
    """Each frame's edges, from 0 to 1, without their colour.

    Args:
        threshold: the step between neighbouring pixels, as a share of the range, that is a full edge.
            Steps of less than a quarter of it are none.
    """

    channels = 1

    def __init__(self, threshold: PositiveFloat = 0.4) -> None:
        self.threshold = threshold

    def __call__(self, pixels: Tensor) -> Tensor:
        strength = torch.hypot(*gradients(rearrange(pixels, "b c t h w -> (b t) c h w"))).amax(dim=1)
        edges = ((strength / self.threshold - 0.25) / 0.75).clamp(0, 1)
        return rearrange(edges, "(b t) h w -> b 1 t h w", b=len(pixels))


@CONDITION.register_class("motion")
class Motion(Condition):
    """The optical flow from each frame to the next. The last frame repeats the one before it."""

    channels = 2
    min_frames = 2

    def __call__(self, pixels: Tensor) -> Tensor:
        flow = optical_flow(pixels).asinh()  # a drift and a fast pan both stay in range
        return torch.cat([flow, flow[:, :, -1:]], dim=2)
