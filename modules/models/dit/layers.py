"""The video transformer's layers, and the text encoder that may be trained together with it."""

import torch
from torch import Tensor, nn

from ..layers.basic import XavierLinear, attend, sinusoidal_features
from ..layers.positions import rotate


class NormedAttention(nn.Module):
    """Attention with layer norm on queries and keys, which bounds its logits (Dehghani et al. 2023)."""

    def __init__(self, dim: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.to_q = XavierLinear(dim, dim, bias=False)
        self.to_k = XavierLinear(dim, dim, bias=False)
        self.to_v = XavierLinear(dim, dim, bias=False)
        self.q_norm = nn.LayerNorm(head_dim, bias=False)
        self.k_norm = nn.LayerNorm(head_dim, bias=False)
        self.to_out = XavierLinear(dim, dim)

    def forward(
        self, x: Tensor, context: Tensor, rotary: Tensor | None = None, key_mask: Tensor | None = None
    ) -> Tensor:
        heads = (-1, self.head_dim)
        q = self.q_norm(self.to_q(x).unflatten(-1, heads))
        k = self.k_norm(self.to_k(context).unflatten(-1, heads))
        v = self.to_v(context).unflatten(-1, heads)
        if rotary is not None:
            q, k = rotate(q, rotary), rotate(k, rotary)
        out: Tensor = self.to_out(attend(q, k, v, key_mask))
        return out


def mlp(in_dim: int, hidden_dim: int, out_dim: int) -> nn.Sequential:
    return nn.Sequential(XavierLinear(in_dim, hidden_dim), nn.GELU(), XavierLinear(hidden_dim, out_dim))


class TextEncoder(nn.Module):
    """A pre-norm transformer over token ids, with sinusoidal positions."""

    def __init__(self, vocab_size: int, dim: int, depth: int, head_dim: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, dim)
        self.blocks = nn.ModuleList(TextBlock(dim, head_dim) for _ in range(depth))

    def forward(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        """`[batch, length, 1]` to `[batch, length, dim]`."""
        x: Tensor = self.embed(ids.squeeze(-1))
        x = x + sinusoidal_features(torch.arange(x.shape[1], device=x.device), x.shape[2]).to(x.dtype)
        for block in self.blocks:
            x = block(x, mask)
        return x


class TextBlock(nn.Module):
    def __init__(self, dim: int, head_dim: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(dim), NormedAttention(dim, head_dim)
        self.feed_forward_norm, self.feed_forward = nn.LayerNorm(dim), mlp(dim, 4 * dim, dim)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        h = self.attention_norm(x)
        x = x + self.attention(h, h, key_mask=mask)
        out: Tensor = x + self.feed_forward(self.feed_forward_norm(x))
        return out
