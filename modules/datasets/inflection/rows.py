"""What both layouts share: numbered lines, tags and limits."""

import re
from typing import NamedTuple

from ....utils.errors import UserError
from .examples import Example

MAX_TOKENS = 1000  # in one line; attention's memory grows with its square
MAX_FORMS = 16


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


def checked(example: Example, line: Line) -> Example:
    if example.length > MAX_TOKENS:
        raise UserError(f"{line.place}: has {example.length:,} tokens, over the limit of {MAX_TOKENS:,}")
    if len(example.sources) > MAX_FORMS:
        raise UserError(f"{line.place}: has {len(example.sources)} forms, over the limit of {MAX_FORMS}")
    return example
