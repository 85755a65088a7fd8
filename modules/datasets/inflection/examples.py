"""One inflection (source forms with their tags, and the wanted form), and the line that it came from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ....utils.errors import UserError

MAX_TOKENS = 1000  # in one line; attention's memory grows with its square
MAX_FORMS = 16

Word = tuple[str, ...]  # in a `.src` file, one character may be several code points


class Form(NamedTuple):
    tags: tuple[str, ...]
    characters: Word


@dataclass(frozen=True, slots=True)
class Example:
    sources: tuple[Form, ...]
    target: Word = ()
    separator: str = ""  # what its layout writes between two characters
    origin: "Example | None" = field(default=None, repr=False, compare=False)  # of one that is made up

    @property
    def characters(self) -> list[str]:
        """Those of all source forms."""
        return [character for form in self.sources for character in form.characters]

    @property
    def tags(self) -> list[str]:
        return [tag for form in self.sources for tag in form.tags]

    @property
    def length(self) -> int:
        return max(len(self.characters) + len(self.tags), len(self.target))


def vocabulary_of(examples: Iterable[Example]) -> dict[str, list[str]]:
    characters: set[str] = set()
    tags: set[str] = set()
    for example in examples:
        characters.update(example.characters, example.target)
        tags.update(example.tags)
    return {"characters": sorted(characters), "tags": sorted(tags)}


class Line(NamedTuple):
    place: str  # such as "train.tsv, line 7"
    text: str


class Row(NamedTuple):
    line: Line
    example: Example


def lines_of(text: str, name: str) -> list[Line]:
    numbered = enumerate(text.split("\n"), 1)
    if lines := [Line(f"{name}, line {number}", line) for number, line in numbered if line.strip()]:
        return lines
    raise UserError(f"{name} is empty")


def split_tags(text: str) -> tuple[str, ...]:
    """`V;PST`, or `pos=V,tense=PST`."""
    return tuple(filter(None, map(str.strip, re.split(r";|,(?=\s*\w+=)", text))))


def checked_row(line: Line, example: Example) -> Row:
    if example.length > MAX_TOKENS:
        raise UserError(f"{line.place}: has {example.length:,} tokens, over the limit of {MAX_TOKENS:,}")
    if len(example.sources) > MAX_FORMS:
        raise UserError(f"{line.place}: has {len(example.sources)} forms, over the limit of {MAX_FORMS}")
    return Row(line, example)
