"""Describes an inflection as three edits of the lemma, at its start, within it and at its end."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from ...datasets.inflection.examples import Word

HEAD, INNER, TAIL = range(3)
ENDING = 2  # so few last characters of a lemma may recur in a suffix by chance
COMMON = 6  # a tail edit with so many examples is a suffix of its own, and not a changed stem with another
LONGEST_CHANGE = 3  # of a stem, in characters


class Edit(NamedTuple):
    slot: int  # `HEAD`, `INNER` or `TAIL`
    old: Word = ()
    new: Word = ()
    later: int = 0  # how often an inner edit's `old` occurs again, further on in the lemma
    moved: Word = ()  # what a head edit puts behind the whole form

    def place(self, lemma: Word) -> int | None:
        """Where `old` starts in this lemma, or None if the edit does not fit it."""
        if self.slot == INNER and self.old:
            places = _places(lemma, self.old)
            return places[-1 - self.later] if self.later < len(places) else None
        start = len(lemma) - len(self.old) if self.slot == TAIL else 0
        return start if lemma[start : start + len(self.old)] == self.old else None


Edits = tuple[Edit, Edit, Edit]


def edited(lemma: Word, head: Edit, inner: Edit, within: int, tail: Edit, end: int) -> Word | None:
    """The form that the edits give at their places, `within` and `end`. None if they overlap."""
    start = len(head.old)
    within = within if inner.old else start
    if not start <= within <= end - len(inner.old):
        return None
    stem = lemma[start:within] + inner.new + lemma[within + len(inner.old) : end]
    return head.new + stem + tail.new + head.moved


def edits_in_cell(pairs: Sequence[tuple[Word, Word]]) -> list[Edits]:
    """For lemmas and their forms with the same tags. An odd form is a changed stem with a usual suffix.

    So `ziehen` to `zog` becomes `ieh` to `og` and a dropped `en`, and tells of `zogen` and `zogst` too.
    """
    found = [edits_between(*pair) for pair in pairs]
    suffixes = Counter[tuple[Word, Word, Word]]()  # by the lemma's ending, and again for any ending
    for (lemma, _), (_, inner, tail) in zip(pairs, found, strict=True):
        if not inner.old:
            suffixes.update((ending, tail.old, tail.new) for ending in (lemma[-ENDING:], ()))
    for index, ((lemma, form), (head, inner, tail)) in enumerate(zip(pairs, found, strict=True)):
        if inner.old or suffixes[(), tail.old, tail.new] < COMMON:
            readings = _with_changed_stem(lemma, form, head, suffixes)
            found[index] = max(readings, default=(0, found[index]))[1]
    return found


def _with_changed_stem(
    lemma: Word, form: Word, head: Edit, suffixes: Counter[tuple[Word, Word, Word]]
) -> Iterator[tuple[float, Edits]]:
    """Each reading as a short inner edit and one of `suffixes`, after how plausible it is."""
    start, rest = len(head.old), form[len(head.new) : len(form) - len(head.moved)]
    ends = range(max(start + 1, len(lemma) - 2 * ENDING), len(lemma) + 1)
    for end, cut in itertools.product(ends, range(1, len(rest) + 1)):
        if (count := suffixes.get(((), lemma[end:], rest[cut:]), 0)) < 2:
            continue
        before = shared_start(lemma[start:end], rest[:cut])
        old, new = lemma[start + before : end], rest[before:cut]
        after = shared_start(old[::-1], new[::-1])
        sizes = len(old) - after, len(new) - after
        if 0 < max(sizes) <= LONGEST_CHANGE:
            inner = _inner_edit(lemma, start + before, sizes[0], new[: sizes[1]], end)
            support = suffixes[lemma[-ENDING:], lemma[end:], rest[cut:]] + count / 50
            yield math.log(support) - sum(sizes), (head, inner, Edit(TAIL, lemma[end:], rest[cut:]))


def edits_between(lemma: Word, form: Word) -> Edits:
    """`absingen` to `sang ab`: move `ab`, change the last `i` to `a`, and drop `en`."""
    start, moved = _moved_start(lemma, form)
    form = form[: len(form) - len(moved)]
    runs = [(start + i, j, size) for i, j, size in _shared_runs(lemma[start:], form)]
    if len(runs) > 1 and _is_infix(_gap(*runs[:2]), sum(size for *_, size in runs[1:])):
        del runs[0]  # it joins the head, since the characters before it place it better than those after it
    while len(runs) > 1 and _is_chance(runs, len(lemma)):
        del runs[-1]
    (first, first_out, size), (last, last_out, last_size) = runs[0], runs[-1]
    inner = Edit(INNER)
    if len(runs) > 1:
        new = form[first_out + size : last_out]
        inner = _inner_edit(lemma, first + size, last - first - size, new, last + last_size)
    head = Edit(HEAD, lemma[:first], form[:first_out], moved=moved)
    return head, inner, Edit(TAIL, lemma[last + last_size :], form[last_out + last_size :])


def shared_start(one: Word, other: Word) -> int:
    """How many first characters are the same."""
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _inner_edit(lemma: Word, start: int, size: int, new: Word, end: int) -> Edit:
    """An insertion takes in a character to go by: the next, or at the stem's `end` the last."""
    if not size and start < end:
        new = (*new, lemma[start])
    elif not size:
        start, new = start - 1, (lemma[start - 1], *new)
    old = lemma[start : start + max(size, 1)]
    return Edit(INNER, old, new, sum(place > start for place in _places(lemma, old)))


def _places(word: Word, part: Word) -> list[int]:
    return [i for i, character in enumerate(word) if character == part[0] and word[i : i + len(part)] == part]


def _moved_start(lemma: Word, form: Word) -> tuple[int, Word]:
    """How many of the lemma's first characters end the form as words of their own, and that end."""
    for space in _places(form, (" ",)):
        words = form[space + 1 :]
        if len(words) < len(lemma) - ENDING and lemma[: len(words)] == words != form[: len(words)]:
            return len(words) + (lemma[len(words)] == " "), form[space:]
    return 0, ()


Run = tuple[int, int, int]  # its start in the lemma, its start in the form, and its length


def _shared_runs(lemma: Word, form: Word) -> list[Run]:
    """The longest run that both have, which may be empty, and the nearest ones on either side of it."""
    i, j, size = SequenceMatcher(None, lemma, form, autojunk=False).find_longest_match()
    before = [(i - a - n, j - b - n, n) for a, b, n in _blocks(lemma[:i][::-1], form[:j][::-1])]
    after = [(i + size + a, j + size + b, n) for a, b, n in _blocks(lemma[i + size :], form[j + size :])]
    return [*reversed(before), (i, j, size), *after]


def _blocks(one: Word, other: Word) -> list[Run]:
    if not (one and other):
        return []
    return list(SequenceMatcher(None, one, other, autojunk=False).get_matching_blocks()[:-1])


def _gap(run: Run, following: Run) -> tuple[int, int]:
    """The characters between two runs, in the lemma and in the form."""
    return following[0] - run[0] - run[2], following[1] - run[1] - run[2]


def _is_infix(gap: tuple[int, int], shared_after: int) -> bool:
    return gap[0] == 0 and gap[1] > 1 and shared_after > ENDING


def _is_chance(runs: list[Run], length: int) -> bool:
    """Whether the last run is better seen as a part of the suffix, like `en` in `machen` and `machten`."""
    (start, _, size), gap = runs[-1], _gap(*runs[-2:])
    if len(runs) > 2:
        return start >= length - 2 * ENDING
    return start >= length - ENDING and (0 in gap or size < min(2, max(gap)))
