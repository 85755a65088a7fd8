"""Positions on a grid of frames, rows and columns: absolute ones, and rotary ones (Su et al. 2021)."""

import torch
from torch import Tensor, nn

from .basic import frequencies

Grid = tuple[int, int, int]

MIN_HEAD_DIM = 6  # one pair of channels for each axis


def grid_angles(grid: Grid, count: int, base: float, device: torch.device) -> Tensor:
    """`[tokens, count]` angles. The axes share them evenly; time takes the remainder."""
    shares = (count - 2 * (count // 3), count // 3, count // 3)
    positions = torch.meshgrid([torch.arange(size, device=device) for size in grid], indexing="ij")
    axes = zip(positions, shares, strict=True)
    return torch.cat([p.reshape(-1, 1) * frequencies(share, base, device) for p, share in axes], dim=1)


def absolute_table(grid: Grid, dim: int, base: float, device: torch.device) -> Tensor:
    """Sinusoids to add to the tokens: `[tokens, dim]`."""
    angles = grid_angles(grid, dim // 2, base, device)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def rotary_table(grid: Grid, head_dim: int, base: float, device: torch.device) -> Tensor:
    """The factors that `rotate` applies: `[2, tokens, 1, head_dim]`."""
    angles = grid_angles(grid, head_dim // 2, base, device)[:, None]
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])


class RotaryTable(nn.Module):
    """`rotary_table` as a module, at whose output a `SequenceSplit` can cut."""

    def __init__(self, head_dim: int, base: float) -> None:
        super().__init__()
        self.head_dim, self.base = head_dim, base

    def forward(self, grid: Grid, device: torch.device) -> Tensor:
        return rotary_table(grid, self.head_dim, self.base, device)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Turn channels `i` and `i + head_dim / 2` of `x`, `[batch, tokens, heads, head_dim]`, as a pair."""
    cos, signed_sin = table
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), signed_sin)
