"""Tables of lemma, form and tags, as SIGMORPHON and UniMorph publish them."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator

from ....utils.errors import UserError
from .examples import Example, Form, Line, Row, checked_row, split_tags

log = logging.getLogger(__name__)

HEADER_LINES = 5  # a header is looked for this far down, below a title

_COLUMNS = {
    **dict.fromkeys(("lemma", "source", "lexeme"), "lemma"),
    **dict.fromkeys(("form", "target", "inflected", "inflection", "inflected form", "word form"), "form"),
    **dict.fromkeys(("tags", "tag", "features", "feats", "msd"), "tags"),
}
_ROLES = ("lemma", "form", "tags")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?|", re.IGNORECASE)
_TAG_LIKE = re.compile(r".*[;=].*|[A-Z0-9.+]+")


def table_rows(lines: list[Line], needs_form: bool) -> Iterator[Row]:
    columns, lines = _columns(_with_tabs(lines))
    used = [name for name in columns if name in _ROLES]
    if needs_form and "form" not in used:
        raise UserError(f"{lines[0].place}: the header above has no column 'form'. Give one that name")
    if unused := [name for name in columns if name not in _ROLES]:
        log.warning("%s: only %s are read, and not %s", lines[0].place, ", ".join(used), ", ".join(unused))
    for line in lines:
        cells = _cells(line.text)
        names = [c for c in used if c != "form"] if len(cells) == 2 and not needs_form else columns
        # Unused cells at a line's end may be absent.
        if len(cells) > len(names) or not set(names[len(cells) :]).isdisjoint(_ROLES):
            wanted = "<TAB>".join(columns if "form" in columns else _ROLES)
            raise UserError(
                f"{line.place}: expected {'' if needs_form else 'lemma<TAB>tags or '}{wanted}, "
                f"but found {len(cells)} column{'s' * (len(cells) != 1)}"
                + ". A header can name the ones to read"
                * (len(cells) > len(names))
            )
        row = dict(zip(names, cells, strict=False))
        tags = split_tags(row["tags"])
        filled = {"lemma": row["lemma"], "form": not needs_form or row["form"], "tags": tags}
        for name, value in filled.items():
            if not value:
                raise UserError(f"{line.place}: the column '{name}' is empty")
        target = tuple(row["form"]) if needs_form else ()
        yield checked_row(line, Example((Form(tags, tuple(row["lemma"])),), target))


def _with_tabs(lines: list[Line]) -> list[Line]:
    """Tags hold commas and semicolons, so those part the cells only where a header shows it."""
    start = [line.text for line in lines[:HEADER_LINES]]
    for delimiter in "" if any("\t" in text for text in start) else ",;":
        headers = ({_COLUMNS.get(cell.strip(' "').lower()) for cell in t.split(delimiter)} for t in start)
        if any({"lemma", "tags"} <= header for header in headers):
            return [line._replace(text="\t".join(_csv_cells(line, delimiter))) for line in lines]
    return lines


def _csv_cells(line: Line, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"{line.place}: {error}") from None


def _columns(lines: list[Line]) -> tuple[list[str], list[Line]]:
    """Each column's role, or else a label for messages, and the lines without any header and title."""
    for index, line in enumerate(lines[:HEADER_LINES]):
        below = [_cells(other.text) for other in lines[index + 1 : index + 200]]
        if names := _header(_cells(line.text), line.place, below):
            if index + 1 == len(lines):
                raise UserError(f"{line.place}: there is nothing below this header")
            above = [other for other in lines[:index] if len(_cells(other.text)) > 1]
            return names, above + lines[index + 1 :]
    return _guessed([_cells(line.text) for line in lines[:200]]), lines


def _guessed(rows: list[list[str]]) -> list[str]:
    """Without a header, only columns of numbers, such as ids and frequencies, can be told to be spare."""
    width = Counter(map(len, rows)).most_common(1)[0][0]
    full = [row for row in rows if len(row) == width]
    words = [column for column in range(width) if not all(_NUMBER.fullmatch(row[column]) for row in full)]
    if width <= 3 or len(words) != 3:
        width, words, full = 3, [0, 1, 2], [row for row in rows if len(row) == 3]
    # The years of the shared task differ in where the tags stand, but the lemma comes before the form.
    tags = max(reversed(words), key=lambda c: sum(bool(_TAG_LIKE.fullmatch(row[c])) for row in full))
    roles = dict(zip([*(column for column in words if column != tags), tags], _ROLES, strict=True))
    return [roles.get(column, f"column {column + 1}") for column in range(width)]


def _header(cells: list[str], place: str, below: list[list[str]]) -> list[str] | None:
    """Of three columns, two known names settle the third, unless it holds numbers."""
    words = [cell.lower().replace("_", " ") for cell in cells]
    # `source` beside `lemma` is where the line came from.
    names = [word if word in _ROLES else _COLUMNS.get(word, "") for word in words]
    names = ["" if name != word and name in words else name for name, word in zip(names, words, strict=True)]
    unnamed = set(_ROLES) - set(names)
    if len(cells) == 3 and len(unnamed) == names.count("") == 1:
        third = names.index("")
        if _TAG_LIKE.fullmatch(cells[third]):
            return None
        if not below or not all(_NUMBER.fullmatch(row[third]) for row in below if len(row) > third):
            names[third] = unnamed.pop()
    if len(cells) > 2 and len(unnamed) == 1 and not any(re.search("[;=]", cell) for cell in cells):
        if unnamed != {"form"}:
            raise UserError(f"{place}: this header has no column '{unnamed.pop()}'. Give one that name")
    elif unnamed - {"form"} or (unnamed and len(cells) > 2):
        return None
    if twice := next((role for role in _ROLES if names.count(role) > 1), None):
        raise UserError(f"{place}: several columns could be the '{twice}'. Give just one that name")
    labels = (f"'{cell}'" if cell else f"column {number}" for number, cell in enumerate(cells, 1))
    return [name or label for name, label in zip(names, labels, strict=True)]


def _cells(text: str) -> list[str]:
    cells = (cell.strip() for cell in text.rstrip().split("\t"))
    return [
        cell[1:-1].replace('""', '"').strip() if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell
        for cell in cells
    ]
