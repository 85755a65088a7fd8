"""The training examples as a table, in which those that are most like a word can be looked up."""

import bisect
import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...datasets.inflection.examples import Example, Word
from .alphabet import Alphabet
from .edits import HEAD, INNER, TAIL, Edit, Edits, edits_in_cell, shared_start

SLOTS = (HEAD, INNER, TAIL)  # also the numbers and the ids of the edits that change nothing
WINDOW = 64  # the rows that are found on either side of a word, in alphabetical order
EDIT_IDS = 2048
FEW = 3  # edits with fewer examples get no id of their own, by which a network could learn them by heart

Cell = tuple[tuple[str, ...], ...]  # a place in a paradigm: the tags of each source form


class Entry(NamedTuple):
    lemma: Word
    cell: Cell
    form: Word


def entry_of(example: Example) -> Entry | None:
    """None for an example with several source words, which the edits of one word cannot describe."""
    example = example.origin or example
    words = [form.characters for form in example.sources if form.characters]
    cell = tuple(tuple(sorted(form.tags)) for form in example.sources)
    return Entry(words[0], cell, example.target) if len(words) == 1 else None


class Precedents:
    """A row for each entry. Edits and cells have numbers."""

    def __init__(self, entries: Sequence[Entry], alphabet: Alphabet) -> None:
        self.entries, self.alphabet = entries, alphabet
        of_cell, of_lemma = defaultdict[Cell, list[int]](list), defaultdict[Word, list[int]](list)
        for row, entry in enumerate(entries):
            of_cell[entry.cell].append(row)
            of_lemma[entry.lemma].append(row)
        by_row: dict[int, Edits] = {}
        for rows in of_cell.values():
            by_row.update(
                zip(rows, edits_in_cell([(entries[r].lemma, entries[r].form) for r in rows]), strict=True)
            )
        found = [by_row[row] for row in range(len(entries))]

        counts = Counter(itertools.chain(map(Edit, SLOTS), *found))
        kinds = Counter(map(_kind, counts.elements()))
        self.edits, numbers = list(counts), {edit: number for number, edit in enumerate(counts)}
        self.slots = np.array([edit.slot for edit in counts])
        self.ids = np.array([_id(edit, kinds[_kind(edit)]) for edit in counts])
        self.likeness = np.array([[_hashed(key) for key in _likeness(edit)] for edit in counts])

        self.rows_of, self.cells = dict(of_lemma), {cell: number for number, cell in enumerate(of_cell)}
        self.tags = np.array([_marks(cell, alphabet) for cell in of_cell])
        self.sizes = np.array(list(map(len, of_cell.values())))

        self.cell_of = np.array([self.cells[entry.cell] for entry in entries], np.int64)
        self.edits_of = np.array([[numbers[e] for e in edits] for edits in found], np.int64)
        self._uses = np.sort(self._pair(self.cell_of[:, None], self.edits_of), axis=None)
        self._profiles = np.zeros((len(SLOTS), EDIT_IDS, len(of_cell)), np.float32)
        np.add.at(self._profiles, (np.array(SLOTS), self.ids[self.edits_of], self.cell_of[:, None]), 1)
        self._profiles[:TAIL, :TAIL] = 0  # most words keep their start and their stem, in any cell
        self._norms = np.linalg.norm(self._profiles, axis=1).clip(min=1)
        self._by_end, self._by_start = (
            [_Alphabetical(words, rows) for rows in (*of_cell.values(), range(len(entries)))]
            for words in ([entry.lemma[::step] for entry in entries] for step in (-1, 1))
        )

    def around(self, lemma: Word, cell: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Four times the rows of other lemmas, and how many characters each shares with this one.

        They end like it, in this cell and in any; then they begin like it, in this cell and in any.
        """
        sides = ((self._by_end, lemma[::-1]), (self._by_start, lemma))
        return [orders[among].around(word) for orders, word in sides for among in (cell, -1)]

    def count(self, cells: np.ndarray, edits: np.ndarray) -> np.ndarray:
        """How many rows have these cells and these edits."""
        keys = self._pair(cells, edits)
        counts: np.ndarray = self._uses.searchsorted(keys, "right") - self._uses.searchsorted(keys)
        return counts

    def similarity(self, cell: int, hidden: Iterable[int]) -> np.ndarray:
        """`[slots, cells]`: the cosine between the edits of this cell, but for rows `hidden`, and of each."""
        own = self._profiles[:, :, cell].copy()
        for row in hidden:
            own[SLOTS, self.ids[self.edits_of[row]]] -= self.cell_of[row] == cell
        own = own[:, used := (own > 0).any(0)].clip(min=0)
        own /= np.linalg.norm(own, axis=1, keepdims=True).clip(min=1)
        cosines: np.ndarray = (own[:, None] @ self._profiles[:, used])[:, 0] / self._norms
        cosines[:, cell] = 1
        return cosines

    def _pair(self, cells: np.ndarray, edits: np.ndarray) -> np.ndarray:
        keys: np.ndarray = cells * len(self.edits) + edits
        return keys


class _Alphabetical:
    """Rows in the order of their words, where those that begin like a given word lie around its place."""

    def __init__(self, words: Sequence[Word], rows: Iterable[int]) -> None:
        self._rows = np.array(sorted(rows, key=words.__getitem__), np.int64)
        self._words = [words[row] for row in self._rows]
        self._with_next = np.array(
            [shared_start(*pair) for pair in itertools.pairwise(self._words)], np.int64
        )

    def around(self, word: Word) -> tuple[np.ndarray, np.ndarray]:
        """The nearest rows of other words, and how many characters each shares."""
        below, above = bisect.bisect_left(self._words, word), bisect.bisect_right(self._words, word)
        before = np.arange(below - 1, max(below - WINDOW, 0) - 1, -1)
        after = np.arange(above, min(above + WINDOW, len(self._words)))
        shared = [
            np.minimum.accumulate(
                [shared_start(word, self._words[side[0]]), *self._with_next[links].tolist()]
            )
            for side, links in ((before, before[1:]), (after, after[:-1]))
            if len(side)
        ]
        return self._rows[np.concatenate([before, after])], np.concatenate([before[:0], *shared])


def _marks(cell: Cell, alphabet: Alphabet) -> np.ndarray:
    """Bool, by the alphabet's ids of tags."""
    marks = np.zeros(1 + len(alphabet.tags), bool)
    marks[[alphabet.tags[tag] for tags in cell for tag in tags if tag in alphabet.tags]] = True
    return marks


def _kind(edit: Edit) -> tuple[Any, ...]:
    """What an edit does, apart from where."""
    if edit.slot != HEAD:
        return edit[:3]
    kept = shared_start(edit.old, edit.new)
    return HEAD, () if edit.moved else edit.old[kept:], edit.new[kept:], bool(kept), bool(edit.moved)


def _id(edit: Edit, examples: int) -> int:
    """By a hash, so that it means the same in the table of other data. Rare edits share one for each slot."""
    if edit == Edit(edit.slot):
        return edit.slot
    first = 2 * len(SLOTS)
    return len(SLOTS) + edit.slot if examples < FEW else first + _hashed(_kind(edit)) % (EDIT_IDS - first)


def _likeness(edit: Edit) -> list[Any]:
    """Keys by which two edits are the same, touch the same characters, or begin to write the same."""
    return [edit, edit.old, (edit.old, edit.new[:1]), (edit.old, edit.new[:2])]


def _hashed(key: Any) -> int:
    return zlib.crc32(ascii(key).encode())
