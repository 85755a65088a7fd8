"""A causal transformer over characters, and the language model that trains it."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ....utils.interfaces.components import Model
from ....utils.registry import MODEL
from ..denoiser import DropoutRate
from ..layers.basic import sinusoidal_features
from .layers import Block, KeyValues
from .search import beam_search

MARK = 256  # opens and ends a text. The ids below it are UTF-8 bytes, so any text fits one vocabulary.

Width = Annotated[int, Field(gt=0, multiple_of=2)]


class CharacterDecoder(nn.Module):
    def __init__(self, dim: int, depth: int, num_heads: int, max_length: int, dropout: float) -> None:
        super().__init__()
        self.max_length = max_length
        self.characters = nn.Embedding(MARK + 1, dim)
        self.positions = nn.Parameter(sinusoidal_features(torch.arange(max_length), dim))
        self.blocks = nn.ModuleList(Block(dim, num_heads, 4 * dim, dropout) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, MARK + 1))

    def repeated_blocks(self) -> list[nn.Module]:
        return list(self.blocks)

    def forward(
        self, written: Tensor, prefix: Tensor | None = None, cache: KeyValues | None = None
    ) -> Tensor:
        """Logits for the byte after each one `written`. `prefix`, `[batch, tokens, dim]`, takes no positions.

        With a cache that has the rest, only the last position is computed.
        """
        first = written.shape[1] - 1 if cache and cache.layers else 0
        x = self.characters(written[:, first:]) + self.positions[first : written.shape[1]]
        if prefix is not None and not first:
            x = torch.cat([prefix, x], dim=1)
        for block in self.blocks:
            x = block(x, cache=cache)
        logits: Tensor = self.head(x[:, first - written.shape[1] :])
        return logits

    def write(
        self, start: Tensor, prefix: Tensor | None, beams: int, max_tokens: int, length_penalty: float
    ) -> list[str]:
        """The text that follows each row of `start`."""
        cache = KeyValues()

        def step(written: Tensor, parents: Tensor) -> Tensor:
            cache.select(parents)
            logits: Tensor = self(written, prefix, cache)
            return logits[:, -1].float().log_softmax(1)

        room = min(max_tokens, self.max_length + 1 - start.shape[1])
        found = beam_search(step, start, MARK, beams, room, length_penalty)
        return [bytes(row).decode(errors="ignore") for row in found]  # the limit may cut a character


@MODEL.register_class()
class CharacterLM(Model):
    """A language model over UTF-8 bytes. `init_from` starts a `PrefixCaptioner` of the same size from it.

    Args:
        max_length: the number of text positions.
    """

    adjustable = ("dropout",)
    fixed_calls = True

    def __init__(
        self,
        dim: Width = 384,
        depth: PositiveInt = 8,
        num_heads: PositiveInt = 8,
        max_length: PositiveInt = 256,
        dropout: DropoutRate = 0.1,
    ) -> None:
        super().__init__()
        self.decoder = CharacterDecoder(dim, depth, num_heads, max_length, dropout)

    def forward(self, written: Tensor) -> Tensor:
        logits: Tensor = self.decoder(written)
        return logits


def opened(text: bytes) -> Sequence[int]:
    return [MARK, *text]
