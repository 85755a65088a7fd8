"""The base of the autoencoders that take each frame alone, and whose latent scale a fit can measure."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from einops import rearrange
from torch import Tensor

from ...utils.devices import to_device
from .variational import VariationalAutoEncoder

INITIAL_LOG_VARIANCE = -6.0  # a fit starts with little posterior noise


class PerFrameAutoEncoder(VariationalAutoEncoder):
    """A subclass calls `add_scale` once it knows its `latent_channels`."""

    per_frame = True
    adjustable: ClassVar[tuple[str, ...]] = ("chunk_size", "decode_chunk_size", "posterior")

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        scale_factor: float | None,
        chunk_size: int,
        decode_chunk_size: int | None,
        posterior: dict[str, Any] | None,
    ) -> None:
        super().__init__(posterior)
        self.chunk_size, self.scale_factor = chunk_size, scale_factor
        self.decode_chunk_size = decode_chunk_size or chunk_size

    def add_scale(self, scale: float = 1.0, shift: float = 0.0) -> None:
        self.register_buffer("scale", torch.tensor(scale))
        self.register_buffer("shift", torch.full((self.latent_channels, 1, 1, 1), shift))

    def encode_frames(self, frames: Tensor) -> Tensor:
        """`[n, 3, height, width]` to the posterior's parameters."""
        raise NotImplementedError

    def decode_frames(self, unscaled: Tensor) -> Tensor:
        raise NotImplementedError

    def encode(self, pixels: Tensor) -> Tensor:
        """The posterior's parameters, `[batch, 2 * latent_channels, frames, height, width]`."""
        return _each_frame(self.encode_frames, pixels, self.chunk_size)

    def sample_latents(self, encoded: Tensor) -> Tensor:
        shift, scale = (to_device(t, encoded.device) for t in (self.shift, self.scale))
        return (self.posterior_of(encoded).sample() - shift) * scale

    def decode(self, latents: Tensor) -> Tensor:
        return _each_frame(self.decode_frames, latents / self.scale + self.shift, self.decode_chunk_size)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        posterior = self.posterior_of(self.encode(pixels))
        return _each_frame(self.decode_frames, posterior.sample(), self.decode_chunk_size), posterior.kl()

    def calibrate(self, encoded: Tensor) -> None:
        latents = self.posterior_of(encoded).sample()
        self.shift.copy_(latents.mean(dim=(0, 2, 3, 4)).view_as(self.shift))
        self.scale.fill_(self.scale_factor or 1 / (latents - self.shift).std().clamp(min=1e-6))


def _each_frame(function: Callable[[Tensor], Tensor], clips: Tensor, chunk_size: int) -> Tensor:
    frames = rearrange(clips, "b c t h w -> (b t) c h w").contiguous(memory_format=torch.channels_last)
    chunks = [frames] if torch.is_grad_enabled() else frames.split(chunk_size)
    results = torch.cat([function(chunk) for chunk in chunks])
    return rearrange(results, "(b t) c h w -> b c t h w", b=len(clips))
