"""A small network that weighs the edits which similar training examples suggest for a word."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....utils.interfaces.components import Model
from .alphabet import Alphabet
from .evidence import (
    JOINT_FEATURES,
    LETTERS,
    OPTION_FEATURES,
    OPTIONS,
    PAIR_FEATURES,
    SHOWN_FEATURES,
    UNIT,
    Evidence,
)
from .layers import embedding
from .precedents import EDIT_IDS

WIDE, NARROW = 48, 32  # the widths for an option, and for the many pairs and choices
# Letters, the shown rows' edits and whole rows are dropped, or it would learn words in place of analogies.
ID_DROPOUT, ROW_DROPOUT, DROPOUT = 0.5, 0.25, 0.1
RULED_OUT = -1e4  # finite, so that a word with no rows to show has a gradient


class EditScorer(Model):
    """Each option attends to the rows that are shown. Then the options of the three slots are combined."""

    fixed_calls = True

    def __init__(self, alphabet: Alphabet) -> None:
        super().__init__()
        tags = 1 + len(alphabet.tags)
        self.tags, self.shown_tags = nn.Linear(tags, WIDE), nn.Linear(tags, NARROW)
        self.edits, self.shown_edits = embedding(EDIT_IDS, WIDE), embedding(EDIT_IDS, NARROW)
        self.letters = embedding(alphabet.size * LETTERS, WIDE)
        self.options, self.shown = nn.Linear(OPTION_FEATURES, WIDE), nn.Linear(SHOWN_FEATURES, NARROW)
        self.query, self.pairs = nn.Linear(WIDE, NARROW), nn.Linear(PAIR_FEATURES, NARROW, bias=False)
        self.attention = nn.Linear(NARROW, 1, bias=False)
        self.mix_in, self.mix_out = nn.Linear(WIDE + NARROW, 2 * WIDE), nn.Linear(2 * WIDE, 1 + NARROW)
        self.joint, self.score = nn.Linear(JOINT_FEATURES, 1, bias=False), nn.Linear(NARROW, 1)

    def hidden_matrices(self) -> list[nn.Parameter]:
        layers = (self.options, self.shown, self.query, self.pairs, self.mix_in, self.mix_out)
        return [weight for layer in layers for weight in layer.parameters() if weight.ndim > 1]

    def forward(self, evidence: Evidence) -> Tensor:
        """`[batch, choices + 1]`: the log-probability of each choice, and last that none of them is right."""
        dtype = self.letters.weight.dtype

        def read(layer: nn.Module, features: Tensor) -> Tensor:
            vectors: Tensor = layer(features.to(dtype) / (1 if features.dtype == torch.bool else UNIT))
            return vectors

        places = torch.arange(LETTERS, device=evidence.letters.device)
        letters = self.letters(evidence.letters * LETTERS + places)
        kept = F.dropout(torch.ones_like(letters[:, :1, :, :1]), ID_DROPOUT, self.training)
        options = read(self.options, evidence.options) + read(self.tags, evidence.tags)[:, None]
        options = options + self.edits(evidence.option_ids) + (letters * kept).sum(2) / 2
        shown = read(self.shown, evidence.shown) + read(self.shown_tags, evidence.shown_tags)
        edits = self.shown_edits(evidence.shown_ids)
        shown = shown + (edits * F.dropout(torch.ones_like(edits[..., :1]), ID_DROPOUT, self.training)).sum(2)
        is_absent = F.dropout(evidence.shown[:, None, :, :1].float(), ROW_DROPOUT, self.training) == 0

        pairs = F.relu(read(self.pairs, evidence.pairs) + self.query(options)[:, :, None] + shown[:, None])
        attention = self.attention(pairs).masked_fill(is_absent, RULED_OUT)
        mixed = F.relu(self.mix_in(torch.cat([options, (attention.softmax(2) * pairs).sum(2)], dim=2)))
        head, inner, tail = self.mix_out(F.dropout(mixed, DROPOUT, self.training)).split(list(OPTIONS), dim=1)

        choices = (head[:, :, None, None] + inner[:, None, :, None] + tail[:, None, None]).flatten(1, 3)
        scores = choices[..., :1] + self.score(F.relu(choices[..., 1:])) + read(self.joint, evidence.joint)
        return F.pad(scores[..., 0].float().masked_fill(~evidence.possible, RULED_OUT), (0, 1)).log_softmax(1)
