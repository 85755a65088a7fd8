"""A text encoder that is trained together with the denoiser."""

import torch
from torch import Tensor, nn

from ..layers.basic import sinusoidal_features
from ..layers.transformer import NormedAttention, mlp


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
