"""What the built-in denoisers have in common, and promise to the engine."""

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from ...utils.errors import UserError

DropoutRate = Annotated[float, Field(ge=0, lt=1)]


class Denoiser(nn.Module, ABC):
    """A network that predicts a diffusion target from noisy latents, a timestep and text."""

    #: The model can be built on the meta device and filled in module by module: it holds no tensor but
    #: its parameters, and each gets its value from the `reset_parameters` of the module that owns it.
    meta_init: ClassVar[bool] = True
    #: The arguments that may change when a run is resumed.
    adjustable: ClassVar[tuple[str, ...]] = ("dropout",)

    def __init__(self, in_dim: int, context_dim: int, spatial_multiple: int) -> None:
        super().__init__()
        self.in_dim = in_dim
        self.context_dim = context_dim
        self.spatial_multiple = spatial_multiple  # latent height and width are multiples of this

    @property
    def optional_parts(self) -> list[str]:
        """Initial weights may lack any of the conditions' encoders."""
        return [f"conditions.{name}" for name in getattr(self, "conditions", ())]

    @abstractmethod
    def forward(
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor | None = None,
        fps: Tensor | None = None,
        y_mask: Tensor | None = None,
    ) -> Tensor:
        """The prediction, `[batch, out_dim, frames, height, width]`.

        Args:
            x: noisy latents, `[batch, in_dim, frames, height, width]`.
            t: timesteps, `[batch]`, whole or not.
            y: text, `[batch, length, context_dim]`.
            fps: frame rates, `[batch]`; read only with `use_fps_condition`.
            y_mask: bool `[batch, length]`, false on padding.
        """

    @abstractmethod
    def repeated_blocks(self) -> list[nn.Module]:
        """The units of sharding and activation checkpointing.

        None holds another. Every batch calls each once, in this order, and gets one tensor back.
        Only a block's own forward touches its parameters.
        """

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
