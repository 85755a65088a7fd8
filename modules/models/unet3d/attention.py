"""The transformers of the 3D UNet. They take frames laid out as in `layers.py`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.basic import ZeroLinear, attend
from ..layers.linear_chains import (
    Affine,
    PointwiseConv,
    ZeroPointwiseConv,
    chained,
    is_plain,
    joined,
    narrow_norm,
)
from .layers import GroupNorm, to_clips, to_frames, to_tokens

ENTRY_NORM_EPS = 1e-6
MAX_HEADS = 65_535  # CUDA attention kernels put the heads on a grid axis of this size


class Attention(nn.Module):
    """Attention from `[batch, tokens, dim]` to itself, or to a context `[batch, length, context_dim]`."""

    def __init__(self, dim: int, head_dim: int, context_dim: int | None = None) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.to_q = nn.Linear(dim, dim, bias=False)
        self.to_k = nn.Linear(context_dim or dim, dim, bias=False)
        self.to_v = nn.Linear(context_dim or dim, dim, bias=False)
        self.to_out = nn.Linear(dim, dim)

    def forward(self, x: Tensor, context: Tensor | None = None, key_mask: Tensor | None = None) -> Tensor:
        context = x if context is None else context
        q, k, v = map(self.split_heads, (self.to_q(x), self.to_k(context), self.to_v(context)))
        out: Tensor = self.to_out(attend(q, k, v, key_mask))
        return out

    def split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], -1, self.head_dim)


class TemporalAttention(Attention):
    """Self-attention over the frames of `[batch, frames, pixels, dim]`, for each pixel apart."""

    def forward(self, x: Tensor, before: Affine | None = None) -> Tensor:  # type: ignore[override]
        """With `before`, the input is `before(x)`."""

        def entering(layer: nn.Linear) -> Any:
            return layer if before is None else joined(before, layer)

        if x.shape[1] == 1:  # a lone frame can only attend to itself
            return chained(entering(self.to_v), self.to_out, x)
        # Pixels count as further heads, so nothing has to be transposed in memory.
        q, k, v = (self.split_heads(entering(layer)(x)) for layer in (self.to_q, self.to_k, self.to_v))
        out: Tensor = self.to_out(attend_in_parts(q, k, v).reshape(*x.shape[:-1], -1))
        return out


def attend_in_parts(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`attend`, for any number of heads."""
    if q.shape[2] <= MAX_HEADS:
        return attend(q, k, v)
    parts = zip(*(x.split(MAX_HEADS, dim=2) for x in (q, k, v)), strict=True)
    return torch.cat([attend(*part) for part in parts], dim=2)


class FeedForward(nn.Module):
    """GEGLU (Shazeer 2020)."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.expand = nn.Linear(dim, 8 * dim)
        self.contract = nn.Linear(4 * dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.contract(self.hidden(x))
        return out

    def hidden(self, x: Tensor) -> Tensor:
        if is_plain(self.expand):  # two products leave dense halves, and no gradients to join
            halves = zip(self.expand.weight.chunk(2), self.expand.bias.chunk(2), strict=True)
            value, gate = (F.linear(x, weight, bias) for weight, bias in halves)
        else:
            value, gate = self.expand(x).chunk(2, dim=-1)
        return value * F.gelu(gate)


class SpatialTransformer(nn.Module):
    """Self-attention within each frame, cross-attention to the text, and a feed-forward layer."""

    def __init__(self, channels: int, head_dim: int, context_dim: int) -> None:
        super().__init__()
        self.norm = GroupNorm(channels, ENTRY_NORM_EPS)
        self.proj_in = nn.Linear(channels, channels)
        # In VGen's order, by which its per-rank EMA files share the tensors out.
        self.attn1, self.ff = Attention(channels, head_dim), FeedForward(channels)
        self.attn2 = Attention(channels, head_dim, context_dim)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(channels) for _ in range(3))
        self.proj_out = ZeroLinear(channels, channels)

    def forward(self, x: Tensor, text: Tensor, text_mask: Tensor | None) -> Tensor:
        h = self.proj_in(to_tokens(self.norm(x)))
        h = h + self.attn1(self.norm1(h))
        # A clip's frames query the text together, so its keys and values are computed once.
        h = h.reshape(len(text), -1, h.shape[-1])
        h = h + self.attn2(self.norm2(h), text, text_mask)
        h = h + self.ff(self.norm3(h))
        return x + to_frames(self.proj_out(h), like=x)


class TemporalTransformer(nn.Module):
    """Self-attention across frames, twice, and a feed-forward layer, at a width of `dim`."""

    def __init__(self, channels: int, head_dim: int, dim: int) -> None:
        super().__init__()
        self.norm = GroupNorm(channels, ENTRY_NORM_EPS)
        self.proj_in = PointwiseConv(channels, dim)
        self.attn1, self.ff = TemporalAttention(dim, head_dim), FeedForward(dim)
        self.attn2 = TemporalAttention(dim, head_dim)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(dim) for _ in range(3))
        self.proj_out = ZeroPointwiseConv(dim, channels)

    def forward(self, x: Tensor, batch: int) -> Tensor:
        tokens = self.norm(to_clips(x, batch)).permute(0, 2, 3, 1)  # [batch, frames, pixels, channels]
        h = self.proj_in(tokens)
        if h.shape[-1] >= 2 * tokens.shape[-1] and all(map(is_plain, self.attn1.children())):
            h = h + self.attn1(*narrow_norm(tokens, self.proj_in, h, self.norm1))
        else:
            h = h + self.attn1(self.norm1(h))
        h = h + self.attn2(self.norm2(h))
        h = chained(self.ff.contract, self.proj_out, self.ff.hidden(self.norm3(h)), between=h)
        return x + to_frames(h, like=x)
