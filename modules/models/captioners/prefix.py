"""A captioner whose character decoder reads the picture as a prefix."""

import itertools
import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ....utils.interfaces.components import Model
from ....utils.registry import MODEL
from ..denoiser import DropoutRate
from ..text.characters import MARK, CharacterDecoder, Width, opened

STEM_CHANNELS, STEM_GRID = (3, 32, 64, 96, 128), 4


class Stem(nn.Module):
    """A small convolutional encoder: uint8 `[batch, height, width, 3]` to `[batch, 16, 128]`."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for before, after in itertools.pairwise(STEM_CHANNELS):
            self.layers.extend([nn.Conv2d(before, after, 3, 2, 1), nn.GroupNorm(8, after), nn.GELU()])
        self.positions = nn.Parameter(torch.randn(STEM_GRID**2, STEM_CHANNELS[-1]) / 2)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = F.adaptive_avg_pool2d(self.layers(pixels.permute(0, 3, 1, 2) / 127.5 - 1), STEM_GRID)
        return maps.flatten(2).mT + self.positions


@MODEL.register_class()
class PrefixCaptioner(Model):
    """The `embedder`'s tokens pass the `projection`, an MLP, and prefix the `decoder` of a `CharacterLM`.

    Without an embedder, a small convolutional `encoder` is trained too.

    Args:
        hidden_dim: the projection's inner width.
        grid: average the patches down to this many a side, for a shorter prefix.
        max_length: the number of text positions. A longer caption is cut.
    """

    adjustable = ("dropout",)
    fixed_calls = True
    optional_parts = ("encoder", "projection")

    def __init__(
        self,
        context_dim: PositiveInt | None = None,
        hidden_dim: PositiveInt = 1536,
        grid: PositiveInt | None = None,
        dim: Width = 384,
        depth: PositiveInt = 8,
        num_heads: PositiveInt = 8,
        max_length: PositiveInt = 256,
        dropout: DropoutRate = 0.1,
    ) -> None:
        super().__init__()
        self.grid, self.max_length = grid, max_length
        self.encoder = nn.Identity() if context_dim else Stem()
        self.projection = nn.Sequential(
            nn.Linear(context_dim or STEM_CHANNELS[-1], hidden_dim), nn.GELU(), nn.Linear(hidden_dim, dim)
        )
        self.decoder = CharacterDecoder(dim, depth, num_heads, max_length, dropout)

    def tokenise(self, caption: str) -> list[int]:
        return [*opened(caption.encode(errors="replace")), MARK][: self.max_length + 1]

    def forward(self, pictures: Tensor, written: Tensor) -> Tensor:
        logits: Tensor = self.decoder(written, self._prefix(pictures))
        return logits

    def caption(self, pictures: Tensor, beams: int, max_tokens: int, length_penalty: float) -> list[str]:
        start = torch.full((len(pictures), 1), MARK, device=pictures.device)
        texts = self.decoder.write(start, self._prefix(pictures), beams, max_tokens, length_penalty)
        return [text.strip() for text in texts]

    def _prefix(self, pictures: Tensor) -> Tensor:
        tokens = self.encoder(pictures)
        if self.grid and (side := math.isqrt(tokens.shape[1])) > self.grid:  # a class token comes first
            maps = tokens[:, -(side**2) :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
            pooled = F.adaptive_avg_pool2d(maps, self.grid).flatten(2).mT
            tokens = torch.cat([tokens[:, : -(side**2)], pooled], dim=1)
        prefix: Tensor = self.projection(tokens)
        return prefix
