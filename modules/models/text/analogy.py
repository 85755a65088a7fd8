"""Inflection by analogy: proposes forms for a word from the training examples that are most like it."""

import json
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ....utils.devices import to_device
from ....utils.errors import Unusable
from ....utils.interfaces.data import Bucket, Dataset
from ...datasets.inflection.examples import Example, Word
from .alphabet import Alphabet
from .evidence import Evidence, Inquiry
from .precedents import Entry, Precedents, entry_of

NEW_LEMMA_RATE = 0.15  # how often training hides all forms of the lemma, since new input may have none
KEPT_LOOK_UPS = 30_000  # of about 7 KB each
PROPOSALS, LEAST_CHANCE = 4, 1e-3
DOUBT = 0.01  # added to each chance, so that analogy cannot overrule a model that is sure
NO_SHAPE = Bucket(1, 1, 1, 1)  # words have none


class Proposals(NamedTuple):
    chances: dict[Word, float]  # of each form that the edits can give
    otherwise: float  # that it is none of them

    def likeliest(self) -> list[Word]:
        likely = (form for form, chance in self.chances.items() if chance >= LEAST_CHANCE)
        return sorted(likely, key=self.chances.__getitem__, reverse=True)[:PROPOSALS]

    def log_chance(self, form: Word) -> float:
        return math.log(self.chances.get(form, self.otherwise) + DOUBT)


class Analogy:
    """It passes over examples with several source words, and those with tags that no entry has."""

    def __init__(self, entries: Iterable[Entry], alphabet: Alphabet, device: torch.device) -> None:
        self._entries, self._alphabet, self._device = list(dict.fromkeys(entries)), alphabet, device
        self._cells = {entry.cell for entry in self._entries}
        self._kept: dict[tuple[Entry, tuple[int, ...]], Evidence] = {}

    @classmethod
    def of(cls, dataset: Dataset, alphabet: Alphabet, device: torch.device) -> "Analogy":
        entries, rng = [], np.random.default_rng(0)
        for row in range(len(dataset)):
            with suppress(Unusable):  # the loader reports such a row when it meets it
                entries.append(entry_of(dataset.load(row, NO_SHAPE, rng)))
        return cls(filter(None, entries), alphabet, device)

    def to_json(self) -> str:
        return json.dumps(self._entries, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str, alphabet: Alphabet, device: torch.device) -> "Analogy":
        entries = (Entry(tuple(a), tuple(map(tuple, cell)), tuple(b)) for a, cell, b in json.loads(text))
        return cls(entries, alphabet, device)

    def loss(self, scorer: nn.Module, examples: Sequence[Example]) -> Tensor:
        """The negative log-likelihood of the forms, summed. In training, none of them is in the table."""
        entries = self._covered(examples).values()
        if not entries:
            return torch.zeros((), device=self._device)
        evidence = self._batch([self._evidence(entry, scorer.training) for entry in entries])
        right: Tensor = scorer(evidence).masked_fill(~evidence.right, -math.inf)
        return -right.logsumexp(1).sum()

    def propose(self, scorer: nn.Module, examples: Sequence[Example]) -> dict[int, Proposals]:
        """By the examples' places in the batch."""
        inquiries = {place: Inquiry(self._table, entry) for place, entry in self._covered(examples).items()}
        if not inquiries:
            return {}
        rows = scorer(self._batch([inquiry.evidence() for inquiry in inquiries.values()])).exp().tolist()
        proposals = {}
        for (place, inquiry), (*row, otherwise) in zip(inquiries.items(), rows, strict=True):
            chances = defaultdict[Word, float](float)
            for form, chance in zip(inquiry.forms, row, strict=True):
                if form:
                    chances[form] += chance
            proposals[place] = Proposals(dict(chances), otherwise)
        return proposals

    @cached_property
    def _table(self) -> Precedents:
        return Precedents(self._entries, self._alphabet)

    def _covered(self, examples: Sequence[Example]) -> dict[int, Entry]:
        entries = enumerate(map(entry_of, examples))
        return {place: entry for place, entry in entries if entry and entry.cell in self._cells}

    def _evidence(self, entry: Entry, is_training: bool) -> Evidence:
        own = self._table.rows_of.get(entry.lemma, []) if is_training else []
        is_new = is_training and random.random() < NEW_LEMMA_RATE
        hidden = tuple(row for row in own if is_new or self._entries[row] == entry)
        evidence = self._kept.get((entry, hidden)) or Inquiry(self._table, entry, hidden).evidence()
        if len(self._kept) < KEPT_LOOK_UPS:
            self._kept[entry, hidden] = evidence
        return evidence

    def _batch(self, words: Sequence[Evidence]) -> Evidence:
        stacked = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*words, strict=True))
        return Evidence(*(to_device(tensor, self._device) for tensor in stacked))
