"""Turns inflection examples into tensors, and ids back into characters."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....utils.devices import to_device
from ...datasets.inflection.examples import Example, Word

PAD, START, UNKNOWN, END = range(4)
FIRST_CHARACTER = END + 1


class Source(NamedTuple):
    """Each is `[batch, tokens]`. A source form is its tags, `START`, its characters and `END`."""

    characters: Tensor  # `PAD` at tags; ids from `Alphabet.size` on are one example's unseen characters
    tags: Tensor  # 0 at characters
    forms: Tensor  # the number of the form
    from_start: Tensor
    from_end: Tensor

    def select(self, rows: Tensor) -> "Source":
        return Source(*(tensor[rows] for tensor in self))


class Encoded(NamedTuple):
    source: Source
    target: Tensor  # [batch, length]: `START`, the characters, `END`, and padding
    unseen: list[list[str]]  # each example's characters with ids from `Alphabet.size` on


class Alphabet:
    def __init__(self, vocabulary: Mapping[str, Sequence[str]]) -> None:
        self.characters = {name: i for i, name in enumerate(vocabulary["characters"], FIRST_CHARACTER)}
        self.tags = {name: i for i, name in enumerate(vocabulary["tags"], 1)}
        self.size = FIRST_CHARACTER + len(self.characters)
        self._names = list(self.characters)

    def encode(self, examples: Sequence[Example], device: torch.device, disguise: float = 0.0) -> Encoded:
        """With the chance `disguise`, one character of an example is treated as unseen, to practise that."""
        sources, targets, unseen = [], [], []
        for example in examples:
            characters = example.characters
            own = list(dict.fromkeys(c for c in characters if c not in self.characters))
            if disguise and not own and random.random() < disguise:
                own = [random.choice(characters)]
            ids = self.characters | {c: i for i, c in enumerate(own, self.size)} if own else self.characters
            tokens = []
            for number, form in enumerate(example.sources):
                known = sorted(self.tags[tag] for tag in form.tags if tag in self.tags)
                word = [START, *(ids[character] for character in form.characters), END]
                tokens += [(PAD, tag, number, 0, 0) for tag in known]
                tokens += [(token, 0, number, i, len(word) - 1 - i) for i, token in enumerate(word)]
            sources.append(tokens)
            targets.append([START, *(ids.get(character, UNKNOWN) for character in example.target), END])
            unseen.append(own)
        source, target = (to_device(_padded(rows), device) for rows in (sources, targets))
        return Encoded(Source(*source.unbind(2)), target, unseen)

    def decode(self, ids: Sequence[int], unseen: Sequence[str]) -> Word:
        return tuple(
            self._names[i - FIRST_CHARACTER] if i < self.size else unseen[i - self.size] for i in ids
        )


def _padded(rows: Sequence[Sequence[Any]]) -> Tensor:
    table = np.zeros((len(rows), max(map(len, rows)), *np.shape(rows[0][0])), np.int64)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return torch.from_numpy(table)
