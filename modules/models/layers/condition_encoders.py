"""The trained encoders through which conditions enter a denoiser (after Wang et al. 2023, VideoComposer)."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ....utils.interfaces.conditions import ConditionShape, Given
from .basic import Patch, ZeroLinear, to_patches

MIN_WIDTH = 48


class ConditionEncoders(nn.ModuleDict):
    """One encoder for each condition. Each ends in zeros, so a new one changes nothing at first."""

    def __init__(self, shapes: Mapping[str, ConditionShape], patch: Patch, map_dim: int, vector_dim: int):
        super().__init__()
        for name, (channels, compression) in shapes.items():
            # Not by `self[name]`, which refuses the names of a dict's methods.
            self._modules[name] = (
                MapEncoder(channels, compression, patch, map_dim)
                if compression
                else nn.Sequential(
                    nn.Linear(channels, vector_dim), nn.SiLU(), ZeroLinear(vector_dim, vector_dim)
                )
            )

    def forward(self, given: Mapping[str, Given], maps: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        """Add to `maps`, `[batch, frames, rows, columns, dim]`, and to `vector`, `[batch, dim]`."""
        for name, (values, rows) in given.items():
            encoded = self[name](values.float())
            if isinstance(self[name], MapEncoder):
                maps = maps.index_add(0, rows, encoded.to(maps.dtype))
            else:
                vector = vector.index_add(0, rows, encoded.to(vector.dtype))
        return maps, vector


class MapEncoder(nn.Module):
    """Folds the values that lie on one latent into its channels, and mixes neighbours within each frame."""

    def __init__(self, channels: int, compression: tuple[int, int], patch: Patch, dim: int) -> None:
        super().__init__()
        self.compression, self.patch = compression, patch
        width = max(MIN_WIDTH, dim // math.prod(patch))
        self.fold = nn.Linear(channels * compression[0] * compression[1] ** 2, width)
        self.mix = nn.Conv2d(width, width, 3, padding=1)
        self.out = ZeroLinear(width * math.prod(patch), dim)

    def forward(self, values: Tensor) -> Tensor:
        """`[batch, channels, frames, height, width]` to `[batch, frames, rows, columns, dim]`."""
        frames, side = self.compression
        if frames > 1:  # a causal autoencoder gives the first frame a latent of its own
            values = torch.cat([values[:, :, :1].expand(-1, -1, frames - 1, -1, -1), values], dim=2)
        h = rearrange(self.fold(to_patches(values, (frames, side, side))), "b t h w c -> (b t) c h w")
        h = h + self.mix(F.silu(h))
        out: Tensor = self.out(
            to_patches(rearrange(h, "(b t) c h w -> b c t h w", b=len(values)), self.patch)
        )
        return out
