"""Rotary position embedding (Su et al. 2021) over frames, rows and columns."""

import torch
from torch import Tensor

from .layers import frequencies

MIN_HEAD_DIM = 6  # one pair of channels for each axis


def rotary_table(grid: tuple[int, int, int], head_dim: int, base: float, device: torch.device) -> Tensor:
    """The factors that `rotate` applies to a `(frames, rows, columns)` grid: `[2, tokens, 1, head_dim]`.

    The axes share a head's channel pairs evenly; time takes the remainder.
    """
    pairs = head_dim // 2
    shares = (pairs - 2 * (pairs // 3), pairs // 3, pairs // 3)
    positions = torch.meshgrid([torch.arange(size, device=device) for size in grid], indexing="ij")
    axes = zip(positions, shares, strict=True)
    angles = torch.cat([p.reshape(-1, 1, 1) * frequencies(share, base, device) for p, share in axes], dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Turn channels `i` and `i + head_dim / 2` of `x`, `[batch, tokens, heads, head_dim]`, as a pair."""
    cos, signed_sin = table
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), signed_sin)
