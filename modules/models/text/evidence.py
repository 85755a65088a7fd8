"""Gathers what the training examples say about one word: the edits that may fit it, and their support."""

import itertools
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ...datasets.inflection.examples import Word
from .alphabet import END, START, UNKNOWN
from .edits import TAIL, Edit, edited
from .precedents import SLOTS, Entry, Precedents

OPTIONS = (4, 8, 10)  # how many edits are considered for each slot
SLOT_OF = np.repeat(SLOTS, OPTIONS)  # of each option

# Rows are found in five views: the lemma's own other forms, and the four of `Precedents.around`.
OWN, END_IN_CELL, END_ANYWHERE, START_IN_CELL, START_ANYWHERE = VIEWS = range(5)
VOTES = np.array([1, 4, 1, 1, 0.1])  # each view's say in which edits are considered
SHOWN = (5, 2, 6, 1, 2)  # how many of each view's nearest rows the network sees one by one
SHOWN_OF_A_LEMMA = 3

BASES = np.array([1.0, 2, 4, 16])  # how many times more a row counts for each further shared character
LONGEST = 10  # longer matches count as this long
UNIT = 40  # features are kept as bytes, in which this is 1
LETTERS, OPTION_FEATURES, SHOWN_FEATURES, PAIR_FEATURES, JOINT_FEATURES = 8, 55, 13, 8, 3


class Evidence(NamedTuple):
    """Arrays for one word, or tensors with a batch axis in front. A choice is one option of each slot."""

    tags: Any  # bool [tags]
    option_ids: Any  # [options]
    letters: Any  # [options, LETTERS]: the lemma's characters at its ends and around the edit
    options: Any  # [options, OPTION_FEATURES]
    shown_tags: Any  # bool [shown, tags]
    shown_ids: Any  # [shown, slots]
    shown: Any  # [shown, SHOWN_FEATURES], of which the first is 0 in padding
    pairs: Any  # [options, shown, PAIR_FEATURES]
    joint: Any  # [choices, JOINT_FEATURES]
    possible: Any  # bool [choices]
    right: Any  # bool [choices + 1]: those that give the entry's form, or else the last


class Inquiry:
    """One word's look-up, as if the table lacked the rows `hidden`, which are of the same lemma."""

    def __init__(self, table: Precedents, entry: Entry, hidden: Collection[int] = ()) -> None:
        self._table, self._entry, self._hidden = table, entry, hidden
        self._cell = table.cells[entry.cell]
        self._tags = table.tags[self._cell]
        own = np.array([row for row in table.rows_of.get(entry.lemma, ()) if row not in hidden], np.int64)
        shared_tags = (table.tags[table.cell_of[own]] & self._tags).sum(1)
        views = [(own, shared_tags), *table.around(entry.lemma, self._cell)]
        self._rows, shared = map(np.concatenate, zip(*views, strict=True))
        self._shared = shared.clip(max=LONGEST)
        self._view = np.repeat(VIEWS, [len(rows) for rows, _ in views])
        self._in_view = self._view == np.array(VIEWS)[:, None]
        self._similarity = table.similarity(self._cell, hidden)[:, table.cell_of[self._rows]]
        weights = self._in_view[:, None] * BASES[:, None] ** self._shared
        self._weights = weights / weights.sum(2, keepdims=True).clip(min=1)  # [views, bases, rows]
        numbers, self._places = self._options()
        self._numbers = numbers.clip(min=0)
        self._edits = [table.edits[number] for number in self._numbers.tolist()]
        self.forms = self._forms((numbers >= 0).tolist())  # of each choice; None where it is impossible

    def evidence(self) -> Evidence:
        table, shown = self._table, self._nearest()
        uses = table.edits_of[self._rows].T[SLOT_OF] == self._numbers[:, None]  # [options, rows]
        right = [form == self._entry.form for form in self.forms]
        return Evidence(
            self._tags,
            table.ids[self._numbers],
            self._letters(),
            _bytes(self._option_features(uses)),
            _padded(table.tags[table.cell_of[self._rows[shown]]]),
            _padded(table.ids[table.edits_of[self._rows[shown]]]),
            _padded(_bytes(self._shown_features(shown))),
            _padded(_bytes(self._pair_features(shown)).swapaxes(0, 1)).swapaxes(0, 1),
            _bytes(self._joint_features(uses)),
            np.array([form is not None for form in self.forms]),
            np.array([*right, not any(right)]),
        )

    def _options(self) -> tuple[np.ndarray, list[int]]:
        """The numbers and places of the fitting edits with most votes, or -1. Doing nothing is always one."""
        table, lemma = self._table, self._entry.lemma
        votes = VOTES @ self._weights[:, :3].sum(1) * (0.1 + self._similarity**2)
        numbers, inverse = np.unique(table.edits_of[self._rows].T.ravel(), return_inverse=True)
        ranked = numbers[np.argsort(-np.bincount(inverse, votes.ravel()), kind="stable")]
        found: list[tuple[int, int]] = []
        for slot, count in zip(SLOTS, OPTIONS, strict=True):
            among = [slot, *ranked[(table.slots[ranked] == slot) & (ranked != slot)].tolist()]
            fitting = ((n, place) for n in among if (place := table.edits[n].place(lemma)) is not None)
            found += itertools.islice(itertools.chain(fitting, itertools.repeat((-1, 0))), count)
        return np.array([number for number, _ in found]), [place for _, place in found]

    def _forms(self, are_real: list[bool]) -> list[Word | None]:
        options = zip(self._edits, self._places, are_real, strict=True)
        slots = [[(e, at) if real else None for e, at, real in itertools.islice(options, n)] for n in OPTIONS]
        return [
            head and inner and tail and edited(self._entry.lemma, head[0], *inner, *tail)
            for head, inner, tail in itertools.product(*slots)
        ]

    def _nearest(self) -> list[int]:
        """The places in `_rows` of those to show. Of equally near ones, those of similar cells come first."""
        order = np.argsort(-self._shared - self._similarity.mean(0), kind="stable")
        chosen, lemmas = dict[int, int](), Counter[Word]()
        for view, count in zip(VIEWS, SHOWN, strict=True):
            enough = len(chosen) + count
            for place in order[self._view[order] == view].tolist():
                lemma = self._table.entries[row := int(self._rows[place])].lemma
                if row not in chosen and (view == OWN or lemmas[lemma] < SHOWN_OF_A_LEMMA):
                    chosen[row] = place
                    lemmas[lemma] += 1
                if len(chosen) == enough:
                    break
        return list(chosen.values())

    def _letters(self) -> np.ndarray:
        known = self._table.alphabet.characters
        ids = [START] * 4 + [known.get(character, UNKNOWN) for character in self._entry.lemma] + [END]
        edges = [ids[4], *ids[-5:-1]]
        spans = ((4 + at, 4 + at + len(edit.old)) for edit, at in zip(self._edits, self._places, strict=True))
        return np.array([[*edges, ids[start - 1], ids[start], ids[end]] for start, end in spans], np.int32)

    def _option_features(self, uses: np.ndarray) -> np.ndarray:
        """In each view: the share of rows that use the edit, their count, and their longest match."""
        lemma, reach = self._entry.lemma, self._in_view * (self._shared + 1)
        longest = (uses[:, None] * reach).max(2, initial=0)
        # Rows of other cells count once more, by how similar their cells are.
        mixed, similar = np.concatenate(self._weights[[OWN, END_ANYWHERE]]).T, self._similarity[SLOT_OF] ** 4
        mass = similar @ mixed
        shapes = [
            (len(edit.old), len(edit.new), len(lemma) - place, 6 * _doubles(edit, lemma))
            for edit, place in zip(self._edits, self._places, strict=True)
        ]
        return np.hstack(
            [
                _spread(uses @ np.concatenate(self._weights).T),
                _spread((uses * similar) @ mixed / (mass + 0.01)),
                _spread(mass),
                np.log1p(uses @ self._in_view.T.astype(float)) / 2,
                longest / 4,
                (reach.max(1, initial=0) - longest) / 4,
                np.log1p(shapes) / 2,
            ]
        )

    def _shown_features(self, shown: list[int]) -> np.ndarray:
        """How each row was found, how near it is, and how usual its edits are in its cell."""
        table, rows, view = self._table, self._rows[shown], self._view[shown]
        cells, letters = table.cell_of[rows], (view != OWN) * self._shared[shown]
        lemmas = [table.entries[row].lemma for row in rows.tolist()]
        tails = [table.edits[number] for number in table.edits_of[rows, TAIL].tolist()]
        return np.column_stack(
            [
                np.ones(len(shown)),
                view == OWN,
                (view == END_IN_CELL) | (view == END_ANYWHERE),
                view >= START_IN_CELL,
                cells == self._cell,
                letters / 4,
                letters >= np.minimum(list(map(len, lemmas)), LONGEST) - 1,  # as the head of a compound
                letters >= len(self._entry.lemma) - 1,
                (table.tags[cells] ^ self._tags).sum(1) / 4,
                list(map(_doubles, tails, lemmas)),
                _spread(table.count(cells[:, None], table.edits_of[rows]) / table.sizes[cells, None]),
            ]
        )

    def _pair_features(self, shown: list[int]) -> np.ndarray:
        """How like an option the row's edit is, and how usual each is in the other's cell."""
        table, rows = self._table, self._rows[shown]
        rivals = table.edits_of[rows].T[SLOT_OF]  # [options, shown]
        return np.dstack(
            [
                table.likeness[rivals] == table.likeness[self._numbers][:, None],
                rivals == SLOT_OF[:, None],
                self._similarity[:, shown][SLOT_OF] ** 2,
                self._usual(table.cell_of[rows], self._numbers[:, None]),
                self._usual(np.array(self._cell), rivals),
            ]
        )

    def _usual(self, cells: np.ndarray, edits: np.ndarray) -> np.ndarray:
        table = self._table
        counts = table.count(cells, edits)
        for row in self._hidden:
            counts -= (cells == table.cell_of[row]) & (edits == table.edits_of[row, SLOT_OF, None])
        return _spread(counts / (table.sizes[cells] + 1))

    def _joint_features(self, uses: np.ndarray) -> np.ndarray:
        """The share of rows that use all three edits of a choice."""
        head, inner, tail = np.split(uses, np.cumsum(OPTIONS[:-1]))
        both = (head[:, None] & inner).reshape(len(head) * len(inner), 1, -1)
        shares = (both * self._weights[:START_IN_CELL, 1]) @ tail.T.astype(float)
        return _spread(shares.swapaxes(1, 2).reshape(-1, JOINT_FEATURES))


def _doubles(edit: Edit, lemma: Word) -> bool:
    """Whether it is a suffix that repeats the character before it."""
    end = len(lemma) - len(edit.old)
    return edit.slot == TAIL and bool(edit.new) and edit.new[:1] == lemma[end - 1 : end]


def _spread(shares: np.ndarray) -> np.ndarray:
    """Shares from 0 to 1, with more room for the small ones."""
    spread: np.ndarray = np.log1p(100 * shares) / 3
    return spread


def _bytes(features: np.ndarray) -> np.ndarray:
    kept: np.ndarray = (features * UNIT).round().clip(0, 255).astype(np.uint8)
    return kept


def _padded(shown: np.ndarray) -> np.ndarray:
    return np.concatenate([shown, np.zeros((sum(SHOWN) - len(shown), *shown.shape[1:]), shown.dtype)])
