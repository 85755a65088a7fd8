"""What the built-in denoisers share."""

from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from ...utils.errors import UserError
from ...utils.interfaces.components import Denoiser, Diffusion
from ...utils.interfaces.conditions import ConditionShape
from ..diffusion.schedulers import TrainedSchedule
from .layers.basic import Patch
from .layers.condition_encoders import ConditionEncoders

DropoutRate = Annotated[float, Field(ge=0, lt=1)]


class VideoDenoiser(Denoiser):
    """Takes latents `[batch, in_dim, frames, height, width]`, and text `[batch, length, context_dim]`."""

    meta_init: ClassVar[bool] = True
    fixed_calls = True
    adjustable: ClassVar[tuple[str, ...]] = ("dropout",)
    trained_schedule: TrainedSchedule | None = None  # the one that its pretrained weights must keep

    def __init__(self, in_dim: int, context_dim: int, spatial_multiple: int) -> None:
        super().__init__()
        self.in_dim, self.context_dim, self.spatial_multiple = in_dim, context_dim, spatial_multiple

    def add_conditions(
        self, shapes: Mapping[str, ConditionShape] | None, patch: Patch, map_dim: int, vector_dim: int
    ) -> None:
        """Give each condition an encoder, which initial weights may lack."""
        self.conditions = ConditionEncoders(shapes or {}, patch, map_dim, vector_dim)
        self.optional_parts = [f"conditions.{name}" for name in self.conditions]

    def check_diffusion(self, diffusion: Diffusion) -> None:
        if self.trained_schedule is not None:
            self.trained_schedule.require(diffusion)

    def check_inputs(self, x: Tensor, y: Tensor | None) -> None:
        """Refuse latents or text that the model was not configured for."""
        if x.ndim != 5:
            raise UserError(
                f"latents should be [batch, channels, frames, height, width], got {list(x.shape)}"
            )
        _, channels, _, height, width = x.shape
        if channels != self.in_dim:
            raise UserError(f"model.in_dim: is {self.in_dim}, but the latents have {channels} channels")
        if y is not None and y.shape[-1] != self.context_dim:
            raise UserError(f"model.context_dim: is {self.context_dim}, but the text has width {y.shape[-1]}")
        if height % self.spatial_multiple or width % self.spatial_multiple:
            raise UserError(
                f"the model needs a latent width and height that are multiples of {self.spatial_multiple}, "
                f"got {width}x{height}; change the resolution"
            )

    def text_or_blank(
        self, x: Tensor, y: Tensor | None, y_mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Text and its mask, with zeros standing in for a caption that is absent or all padding.

        Attention over no keys at all is NaN in some kernels.
        """
        if y is None:
            return x.new_zeros(len(x), 1, self.context_dim), None
        if y_mask is None:
            return y.to(x.dtype), None
        y_mask = y_mask.bool()
        return torch.where(y_mask[..., None], y.to(x.dtype), 0), y_mask | ~y_mask.any(dim=1, keepdim=True)


def parts_of(modules: Iterable[nn.Module], *paths: str) -> list[nn.Module]:
    """The sub-modules at these paths, of each module."""
    return [module.get_submodule(path) for module in modules for path in paths]
