"""Small pieces that the denoisers share."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

Patch = tuple[int, int, int]  # frames, height and width


class XavierLinear(nn.Linear):
    """A linear layer that starts out keeping the variance of its input."""

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class ZeroInit(nn.Module):
    """As a layer's first base, this starts it at zero, so that the branch it ends starts switched off."""

    def reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            nn.init.zeros_(parameter)


class ZeroLinear(ZeroInit, nn.Linear): ...


class ZeroConv2d(ZeroInit, nn.Conv2d): ...


def frequencies(count: int, base: float, device: torch.device) -> Tensor:
    """`count` angular frequencies that fall geometrically from 1 towards `1 / base`."""
    return torch.exp(torch.arange(count, device=device, dtype=torch.float32) * (-math.log(base) / count))


def sinusoidal_features(values: Tensor, dim: int) -> Tensor:
    """Cosines, then sines (Vaswani et al. 2017): `[batch]` to float32 `[batch, dim]`, for an even `dim`."""
    angles = values.float()[:, None] * frequencies(dim // 2, 10_000, values.device)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def attend(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None = None) -> Tensor:
    """Attention over `[batch, tokens, heads, head_dim]`, giving `[batch, tokens, heads * head_dim]`.

    `key_mask` is bool `[batch, keys]`, false on the keys to ignore.
    """
    mask = None if key_mask is None else key_mask[:, None, None]
    q, k, v = (x.to(v.dtype).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


def masked_mean(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """`[batch, length, dim]` to `[batch, dim]`, leaving out the tokens where `mask` is false."""
    if mask is None:
        return tokens.mean(dim=1)
    weights = (mask / mask.sum(dim=1, keepdim=True)).to(tokens.dtype)
    return (tokens * weights[..., None]).sum(dim=1)


def to_patches(x: Tensor, patch_size: Patch) -> Tensor:
    """A clip as `[batch, frames, rows, columns, values]`. Its edges repeat to fill the last patches."""
    for axis, side in enumerate(patch_size, 2):
        if missing := -x.shape[axis] % side:
            x = torch.cat([x, *[x.narrow(axis, -1, 1)] * missing], dim=axis)
    pt, ph, pw = patch_size
    return rearrange(x, "b c (t pt) (h ph) (w pw) -> b t h w (c pt ph pw)", pt=pt, ph=ph, pw=pw)
