"""A small autoencoder that is fitted on the data in under a minute."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ...utils.registry import AUTO_ENCODER
from ...utils.weights import match_state, on_meta, read_state
from ..models.layers.basic import ZeroConv2d
from .per_frame import INITIAL_LOG_VARIANCE, PerFrameAutoEncoder

KEEPS_VARIANCE = math.sqrt(3)  # torch's initial weights pass on a third of it


@AUTO_ENCODER.register_class()
class PatchAutoEncoder(PerFrameAutoEncoder):
    """Folds patches of pixels into channels, so that no layer works at full size.

    Args:
        pretrained: a fitted one of the same sizes, such as a run's `auto_encoder/weights.safetensors`.
        patch_size, widths: the first level has a position for each patch, and each further one halves
            the sides. The defaults shrink a side 16 times.
        scale_factor, chunk_size, decode_chunk_size, posterior: as for `AutoencoderKL`.
    """

    def __init__(
        self,
        pretrained: Annotated[str, Field(pattern=r"\.safetensors$")] | None = None,
        latent_channels: PositiveInt = 12,
        patch_size: PositiveInt = 4,
        widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (32, 32, 48),
        scale_factor: PositiveFloat | None = None,
        chunk_size: PositiveInt = 64,
        decode_chunk_size: PositiveInt | None = None,
        posterior: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(scale_factor, chunk_size, decode_chunk_size, posterior)
        self.latent_channels, self.patch_size = latent_channels, patch_size
        self.spatial_compression = patch_size * 2 ** (len(widths) - 1)
        values = 3 * patch_size**2

        self.from_patches = _conv(values, widths[0])
        self.encoder = nn.Sequential(Residual(widths[0]))
        for wide, deep in pairwise(widths):
            self.encoder.extend([_conv(wide, deep, stride=2), Residual(deep)])
        self.to_latents = _conv(widths[-1], latent_channels, side=1)
        # One for each channel. Computed from the frame, it can overflow at the high rate of a short fit.
        self.log_variance = nn.Parameter(torch.full((latent_channels,), INITIAL_LOG_VARIANCE))

        self.from_latents = _conv(latent_channels, widths[-1])
        self.decoder = nn.Sequential(Residual(widths[-1]), Residual(widths[-1]))
        for deep, wide in pairwise(reversed(widths)):
            self.decoder.extend([_conv(deep, 4 * wide, side=1), nn.PixelShuffle(2)])
            self.decoder.extend([Residual(wide), Residual(wide)])
        self.to_patches = _conv(widths[0], values, gain=0.1)

        self.add_scale()
        if pretrained and not on_meta():
            state = read_state(Path(pretrained))
            self.load_state_dict(match_state(self, state, f"auto_encoder.pretrained: {pretrained}"))
        if scale_factor:
            self.scale.fill_(scale_factor)

    def hidden_matrices(self) -> list[Tensor]:
        """The first and last layers too: patches of pixels are so alike that AdamW learns them slowly."""
        return [parameter for parameter in self.parameters() if parameter.ndim > 1]

    def encode_frames(self, frames: Tensor) -> Tensor:
        patches = F.pixel_unshuffle(frames, self.patch_size)
        mean = self.to_latents(self.encoder(self.from_patches(patches)))
        return torch.cat([mean, self.log_variance[:, None, None].expand_as(mean)], dim=1)

    def decode_frames(self, unscaled: Tensor) -> Tensor:
        return F.pixel_shuffle(self.to_patches(self.decoder(self.from_latents(unscaled))), self.patch_size)


class Residual(nn.Module):
    """A norm over each position's channels and two convolutions, on a branch that starts switched off."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _conv(channels, channels, gain=2.0)
        self.second = ZeroConv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        normed = F.layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1)
        out: Tensor = x + self.second(F.gelu(self.first(normed)))
        return out


@torch.no_grad()
def _conv(
    in_channels: int, channels: int, side: int = 3, stride: int = 1, gain: float = KEEPS_VARIANCE
) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, channels, side, stride, padding=side // 2)
    conv.weight.mul_(gain)
    conv.get_parameter("bias").zero_()
    return conv
