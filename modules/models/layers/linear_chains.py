"""Linear layers in a row are one linear layer. Multiplying their weights first can be far less work."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .basic import ZeroInit, ZeroLinear


class PointwiseConv(nn.Conv1d):
    """A linear layer on `[..., channels]` whose weight has a 1D convolution's shape, as in VGen's files."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.squeeze(-1), self.bias)


class ZeroPointwiseConv(ZeroInit, PointwiseConv): ...


class Affine(NamedTuple):
    """A linear layer whose tensors were computed from those of others."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def is_plain(layer: object) -> bool:
    """Whether its weight and bias say all that it does. With an adapter, it has to be called."""
    return type(layer) in (nn.Linear, ZeroLinear, PointwiseConv, ZeroPointwiseConv, Affine)


def joined(first: Any, second: Any) -> Affine:
    """Two plain layers as one."""
    # As a matrix: for a vector, torch changes the product in place, which selective checkpointing refuses.
    bias = second.bias if first.bias is None else second(first.bias[None])[0]
    return Affine(second.weight.flatten(1) @ first.weight.flatten(1), bias)


def chained(first: Any, second: Any, x: Tensor, between: Tensor | None = None) -> Tensor:
    """`second(first(x) + between)`, in whichever order of products is less work."""
    if is_plain(first) and is_plain(second):
        (middle, entering), leaving, tokens = first.weight.shape[:2], len(second.weight), x.shape[:-1].numel()
        if leaving * entering * (middle + tokens) < tokens * middle * (
            entering + leaving * (between is None)
        ):
            out = joined(first, second)(x)
            return out if between is None else out + F.linear(between, second.weight.flatten(1))
    result: Tensor = second(first(x) if between is None else between + first(x))
    return result


def narrow_norm(x: Tensor, widen: Any, wide: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Affine]:
    """`norm(wide)`, where `wide` is `widen(x)`, as a linear layer on an input one channel wider than `x`.

    Centring and the gain are linear. Only the division by each token's deviation is not, and being one
    number for the token, it can be done first.
    """
    weight = torch.cat([widen.weight.flatten(1), widen.bias[:, None]], dim=1)
    variance = wide.to(weight.dtype).var(dim=-1, correction=0, keepdim=True)
    narrow = F.pad(x, (0, 1), value=1) * (variance + norm.eps).rsqrt()
    return narrow, Affine(norm.weight[:, None] * (weight - weight.mean(dim=0)), norm.bias)
