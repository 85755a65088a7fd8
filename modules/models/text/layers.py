"""Pre-norm transformer blocks that can keep their keys and values while decoding."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....utils.errors import UserError
from ..layers.basic import XavierLinear


class Packing:
    """Leaves the padding out of all but attention itself. In a batch of words, it is nearly half the work."""

    def __init__(self, real: Tensor | None = None) -> None:
        """`real` is bool `[batch, length]`. Without it, nothing is packed."""
        self._places = None
        # On a GPU the host would have to wait for the number of tokens, and padding costs little there.
        if real is not None and real.device.type == "cpu":
            self._places = real.flatten().nonzero()[:, 0], real.shape

    def pack(self, x: Tensor) -> Tensor:
        """`[batch, length, dim]` to `[tokens, dim]`."""
        return x if self._places is None else x.flatten(0, 1).index_select(0, self._places[0])

    def pad(self, x: Tensor) -> Tensor:
        if self._places is None:
            return x
        index, shape = self._places
        return x.new_zeros(shape.numel(), x.shape[1]).index_add_(0, index, x).view(*shape, -1)


UNPACKED = Packing()


class Context(NamedTuple):
    """What cross-attention reads."""

    tokens: Tensor
    packing: Packing = UNPACKED


class KeyValues:
    """Each attention's keys and values so far, `[2, rows, heads, tokens, head_dim]`."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, Tensor] = {}

    def select(self, rows: Tensor) -> None:
        self.layers = {layer: stored[:, rows] for layer, stored in self.layers.items()}


class Attention(nn.Module):
    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        if dim % num_heads:
            raise UserError(f"model.dim: {dim} should be a multiple of model.num_heads, {num_heads}")
        self.num_heads = num_heads
        self.to_q, self.to_kv = XavierLinear(dim, dim), XavierLinear(dim, 2 * dim)
        self.to_out = XavierLinear(dim, dim)

    def forward(
        self,
        x: Tensor,
        packing: Packing,
        mask: Tensor | None,
        context: Context | None,
        cache: KeyValues | None,
    ) -> Tensor:
        """Attend to `context`, or to `x` and what the cache has before it. Without a mask, that is causal.

        `mask` is added to the logits, and broadcasts to `[batch, heads, queries, keys]`.
        """
        stored = cache.layers.get(self) if cache else None
        if stored is not None and context is not None:
            kv = stored
        else:
            kv = context.packing.pad(self.to_kv(context.tokens)) if context else packing.pad(self.to_kv(x))
            kv = kv.unflatten(-1, (2, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
            kv = kv if stored is None else torch.cat([stored, kv], dim=3)
        if cache:
            cache.layers[self] = kv
        q = packing.pad(self.to_q(x)).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
        keys, values = kv
        causal = mask is None and stored is None  # after the first call, the cache takes one token at a time
        mask = None if mask is None else mask.to(q.dtype)
        out = F.scaled_dot_product_attention(q, keys, values, mask, is_causal=causal)
        result: Tensor = self.to_out(packing.pack(out.transpose(1, 2).flatten(2)))
        return result


class Block(nn.Module):
    """Self-attention, attention to a context if `cross`, and a feed-forward layer."""

    def __init__(
        self, dim: int, num_heads: int, hidden_dim: int, dropout: float, cross: bool = False
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(dim), Attention(dim, num_heads)
        if cross:
            self.cross_norm, self.cross_attention = nn.LayerNorm(dim), Attention(dim, num_heads)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), XavierLinear(dim, hidden_dim), nn.GELU(), XavierLinear(hidden_dim, dim)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        packing: Packing = UNPACKED,
        mask: Tensor | None = None,
        context: Context | None = None,
        context_mask: Tensor | None = None,
        cache: KeyValues | None = None,
    ) -> Tensor:
        """`[batch, tokens, dim]`, as `packing` packs that, to the same."""
        x = x + self.dropout(self.attention(self.attention_norm(x), packing, mask, None, cache))
        if context is not None:
            x = x + self.dropout(
                self.cross_attention(self.cross_norm(x), packing, context_mask, context, cache)
            )
        out: Tensor = x + self.dropout(self.feed_forward(x))
        return out


def embedding(count: int, dim: int) -> nn.Embedding:
    """Vectors of about unit length, so that the table can also give the logits."""
    table = nn.Embedding(count, dim)
    nn.init.normal_(table.weight, std=dim**-0.5)
    return table
