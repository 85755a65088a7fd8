"""The feature-invariant transformer for inflection, with an optional copy mechanism."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ....utils.errors import UserError
from ....utils.interfaces.components import Model
from ....utils.registry import MODEL
from ....utils.weights import on_meta
from ...datasets.inflection.examples import MAX_FORMS, Example, Word
from ..denoiser import DropoutRate
from ..layers.basic import XavierLinear, sinusoidal_features
from .alphabet import END, PAD, START, UNKNOWN, Alphabet, Source
from .layers import UNPACKED, Block, Context, KeyValues, Packing, embedding
from .search import beam_search

MATCHED = 4  # how many of the last output characters are compared with the source
TINY = 1e-20  # the probability of what can be neither written nor copied


@MODEL.register_class()
class InflectionTransformer(Model):
    """Wu, Cotterell and Hulden (2021): characters have positions and tags have none, so their order is free.

    Args:
        copy: also point at source characters (Gu et al. 2016), unseen ones included. Attention then leans
            towards the places in the source that follow what was just written.
    """

    adjustable = ("dropout",)
    fixed_calls = True

    def __init__(
        self,
        vocabulary: dict[str, list[str]] | None = None,
        dim: Annotated[int, Field(gt=0, multiple_of=4)] = 256,
        num_heads: PositiveInt = 4,
        hidden_dim: PositiveInt = 1024,
        encoder_layers: PositiveInt = 4,
        decoder_layers: PositiveInt = 4,
        dropout: DropoutRate = 0.1,
        copy: bool = False,
    ) -> None:
        super().__init__()
        if vocabulary is None and not on_meta():
            raise UserError("data.dataset: InflectionTransformer needs one with a vocabulary()")
        self.vocabulary = vocabulary or {"characters": [], "tags": []}
        self.alphabet, self.dim, self.copy = Alphabet(self.vocabulary), dim, copy
        self.characters = embedding(self.alphabet.size, dim)
        self.tags = embedding(1 + len(self.alphabet.tags), dim)
        self.types, self.forms = embedding(2, dim), embedding(MAX_FORMS, dim)
        self.encoder = nn.ModuleList(
            Block(dim, num_heads, hidden_dim, dropout) for _ in range(encoder_layers)
        )
        self.decoder = nn.ModuleList(
            Block(dim, num_heads, hidden_dim, dropout, cross=True) for _ in range(decoder_layers)
        )
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.dropout = nn.Dropout(dropout)
        if copy:
            self.pointer = XavierLinear(dim, dim)
            # For each head of each layer, and for the pointer. Some heads start free to look elsewhere.
            leaning = torch.cat([torch.linspace(2, 0, num_heads).repeat(decoder_layers), torch.full((1,), 2)])
            self.match_weights = nn.Parameter(leaning[:, None].repeat(1, MATCHED))

    def repeated_blocks(self) -> list[nn.Module]:
        return [*self.encoder, *self.decoder]

    def forward(self, source: Source, written: Tensor) -> Tensor:
        """Log-probabilities of the character after each one `written`: `[batch, length, ids]`."""
        return self._decode(source, self._encode(source), written, None)

    @torch.no_grad()
    def inflect(self, examples: Sequence[Example], beams: int, max_length: int) -> list[Word]:
        source, target, unseen = self.alphabet.encode(examples, self.characters.weight.device)
        tokens, packing = self._encode(source)
        context, cache = packing.pad(tokens), KeyValues()

        def step(written: Tensor, parents: Tensor) -> Tensor:
            nonlocal source, context
            source, context = source.select(parents), context[parents]
            cache.select(parents)
            scores = self._decode(source, Context(context), written, cache)[:, 0]
            scores[:, :END] = -math.inf
            return scores.masked_fill(scores <= math.log(2 * TINY), -math.inf)

        found = beam_search(step, target[:, :1], END, beams, max_length)
        return [self.alphabet.decode(ids, own) for ids, own in zip(found, unseen, strict=True)]

    def _encode(self, source: Source) -> Context:
        is_tag = source.tags > 0
        places = [self._positions(p, self.dim // 2) for p in (source.from_start, source.from_end)]
        characters = self._embed(source.characters) + torch.cat(places, dim=2)
        x = torch.where(is_tag[..., None], self.tags(source.tags) * self.dim**0.5, characters)
        x = x + (self.types(is_tag.long()) + self.forms(source.forms)) * (self.dim**0.5 / 2)
        packing, mask = Packing(is_tag | (source.characters != PAD)), _padding(source)
        x = self.dropout(packing.pack(x))
        for block in self.encoder:
            x = block(x, packing, mask)
        return Context(self.encoder_norm(x), packing)

    def _decode(self, source: Source, context: Context, written: Tensor, cache: KeyValues | None) -> Tensor:
        """With a cache, only the last position is computed."""
        new = slice(-1 if cache else 0, None)
        positions = torch.arange(written.shape[1], device=written.device)[new]
        packing = UNPACKED if cache else Packing((written != PAD) & (written != END))
        x = self.dropout(packing.pack(self._embed(written[:, new]) + self._positions(positions, self.dim)))
        masks = [_padding(source)] * len(self.decoder)
        if self.copy:
            leaning = torch.einsum("btsm,hm->bhts", _matches(written, source)[:, new], self.match_weights)
            masks = list((masks[0] + leaning[:, :-1]).chunk(len(self.decoder), dim=1))
        for block, mask in zip(self.decoder, masks, strict=True):
            x = block(x, packing, None, context, mask, cache)
        x = self.decoder_norm(x)
        logits = packing.pad(F.linear(x, self.characters.weight)).float()
        if not self.copy:
            return logits.log_softmax(2)

        pointing = packing.pad(self.pointer(x)) @ context.packing.pad(context.tokens).mT
        pointing = pointing.float() / self.dim**0.5 + leaning[:, -1]
        pointing = pointing.masked_fill(source.characters[:, None] < END, -math.inf)
        own, copied = torch.cat([logits, pointing], 2).softmax(2).tensor_split([self.alphabet.size], dim=2)
        room = F.pad(own, (0, copied.shape[2]))  # each source token may be another unseen character
        return (room.scatter_add(2, source.characters[:, None].expand_as(copied), copied) + TINY).log()

    def _embed(self, ids: Tensor) -> Tensor:
        vectors: Tensor = self.characters(ids.masked_fill(ids >= self.alphabet.size, UNKNOWN)) * self.dim**0.5
        return vectors

    @staticmethod
    def _positions(places: Tensor, dim: int) -> Tensor:
        return sinusoidal_features(places.flatten(), dim).view(*places.shape, dim)


def _padding(source: Source) -> Tensor:
    """To add to attention's logits: `[batch, 1, 1, tokens]`."""
    return torch.where((source.characters == PAD) & (source.tags == 0), -math.inf, 0.0)[:, None, None]


def _matches(written: Tensor, source: Source) -> Tensor:
    """`[b, t, s, m]` is 1 where output character `t - m` is the source's `s - 1 - m`."""
    same = (written[:, :, None] == source.characters[:, None]) & (written[:, :, None] >= START)
    padded = F.pad(same, (MATCHED, 0, MATCHED, 0))
    length, tokens = same.shape[1:]
    shifted = [padded[:, MATCHED - m :, MATCHED - 1 - m :][:, :length, :tokens] for m in range(MATCHED)]
    return torch.stack(shifted, dim=3).float()
