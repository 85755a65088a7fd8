"""`.src` and `.tgt` files: lines of tokens between spaces."""

import re

from ....utils.errors import UserError
from ....utils.storage.paths import Location
from ....utils.text import read_text
from .examples import Example, Form, Line, Row, checked_row, lines_of, split_tags

# Three spaces between two characters are a space within the word.
_TOKEN = re.compile(r"(?<=[^\s>#] ) (?= [^\s<#])|\S+")


def read_pair(source: Location, target: Location) -> list[Row]:
    texts = [read_text(path).rstrip() for path in (source, target)]
    sources, targets = lines_of(texts[0], str(source)), lines_of(texts[1], str(target))
    # Blank lines are skipped. But where they lie at other places in the two files, lines may be missing.
    blank = [{n for n, line in enumerate(text.split("\n"), 1) if not line.strip()} for text in texts]
    misplaced = blank[0] ^ blank[1]
    same_length = texts[0].count("\n") == texts[1].count("\n")
    if misplaced and (all(blank) or same_length):
        empty, other = (source, target) if min(misplaced) in blank[0] else (target, source)
        raise UserError(f"{empty}, line {min(misplaced)}: is blank, but that line of {other.name} is not")
    if len(sources) != len(targets):
        raise UserError(
            f"{source} has {len(sources):,} lines, but {target} has {len(targets):,}. "
            "They must pair line by line"
        )
    unspaced = [line for line in targets if len(line.text.split()) == 1 and len(line.text.strip()) > 3]
    if 2 * len(unspaced) > len(targets):
        raise UserError(f"{unspaced[0].place}: should have a space between its characters")
    return [
        checked_row(line, Example(source_forms(line), tuple(_TOKEN.findall(partner.text)), " "))
        for line, partner in zip(sources, targets, strict=True)
    ]


def source_forms(line: Line) -> tuple[Form, ...]:
    """Tokens in angle brackets are tags, and `#` starts the next source form."""
    forms: list[tuple[list[str], list[str]]] = [([], [])]
    for token in _TOKEN.findall(line.text.replace("><", "> <")):
        if token == "#":
            forms.append(([], []))
        elif len(token) > 2 and token[0] + token[-1] == "<>":
            forms[-1][0].extend(split_tags(token[1:-1]))
        elif len(token) > 1 and (token[0] == "<" or token[-1] == ">"):
            raise UserError(f"{line.place}: '{token[:40]}' is not a whole tag, such as <PST>")
        else:
            forms[-1][1].append(token)
    if not any(characters for _, characters in forms):
        raise UserError(f"{line.place}: has no characters to inflect")
    return tuple(Form(tuple(tags), tuple(characters)) for tags, characters in forms if tags or characters)
