"""Builds HTML in which every string is text, unless this module made it."""

import html
import re
from collections.abc import Iterable, Sequence

_VOID = ("img", "meta")
# A file name that is not UTF-8 has lone surrogates, and HTML has no way to write those or control codes.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f\ud800-\udfff]")


class Markup(str):
    __slots__ = ()


def tag(name: str, /, *content: object, **attributes: object) -> Markup:
    """`class_` is `class`, other underscores are hyphens, and `True` is an attribute without a value."""
    opening = name
    for key, value in attributes.items():
        opening += (
            " " + key.rstrip("_").replace("_", "-") + ("" if value is True else f'="{_escaped(value)}"')
        )
    return Markup(f"<{opening}>" + ("" if name in _VOID else f"{joined(content)}</{name}>"))


def joined(content: Iterable[object]) -> Markup:
    return Markup("".join(map(_escaped, content)))


def table(head: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    """The first cell of each row is its heading. A wide table scrolls on its own."""
    body = (
        tag("tr", tag("th", first, scope="row"), *(tag("td", cell) for cell in rest)) for first, *rest in rows
    )
    top = tag("tr", *(tag("th", cell, scope="col") for cell in head))
    return tag("div", tag("table", tag("thead", top), tag("tbody", *body)), class_="scroll")


def _escaped(value: object) -> str:
    if isinstance(value, Markup):
        return value
    return html.escape(_UNWRITABLE.sub(lambda match: ascii(match[0])[1:-1], str(value)))
