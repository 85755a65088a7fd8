"""Tables of lemma, form and tags, as SIGMORPHON and UniMorph publish them."""

import re
from collections.abc import Iterator

from ....utils.errors import UserError
from .examples import Example, Form, Line, Row, checked_row, split_tags

HEADER_LINES = 5  # a header is looked for this far down, below a title

_COLUMNS = {
    **dict.fromkeys(("lemma", "source", "lexeme"), "lemma"),
    **dict.fromkeys(("form", "target", "inflected", "inflection", "inflected form", "word form"), "form"),
    **dict.fromkeys(("tags", "tag", "features", "feats", "msd"), "tags"),
}
_TAG_LIKE = re.compile(r".*[;=].*|[A-Z0-9.+]+")


def table_rows(lines: list[Line], needs_form: bool) -> Iterator[Row]:
    columns, lines = _columns(lines)
    for line in lines:
        cells = _cells(line.text)
        names = [c for c in columns if c != "form"] if len(cells) == 2 and not needs_form else columns
        if len(cells) != len(names) or (needs_form and "form" not in names):
            wanted = "<TAB>".join(columns if "form" in columns else ("lemma", "form", "tags"))
            raise UserError(
                f"{line.place}: expected {'' if needs_form else 'lemma<TAB>tags or '}{wanted}, "
                f"but found {len(cells)} column{'s' * (len(cells) != 1)}"
            )
        row = dict(zip(names, cells, strict=True))
        tags = split_tags(row["tags"])
        filled = {"lemma": row["lemma"], "form": not needs_form or row["form"], "tags": tags}
        for name, value in filled.items():
            if not value:
                raise UserError(f"{line.place}: the column '{name}' is empty")
        target = tuple(row["form"]) if needs_form else ()
        yield checked_row(line, Example((Form(tags, tuple(row["lemma"])),), target))


def _columns(lines: list[Line]) -> tuple[list[str], list[Line]]:
    """The columns' order, and the lines without any header and title."""
    for index, line in enumerate(lines[:HEADER_LINES]):
        if names := _header(_cells(line.text)):
            if index + 1 == len(lines):
                raise UserError(f"{line.place}: there is nothing below this header")
            above = [other for other in lines[:index] if len(_cells(other.text)) > 1]
            return names, above + lines[index + 1 :]
    # The years of the shared task differ in where the tags stand, but the lemma comes before the form.
    rows = [cells for line in lines[:200] if len(cells := _cells(line.text)) == 3]
    place = max((2, 1, 0), key=lambda column: sum(bool(_TAG_LIKE.fullmatch(row[column])) for row in rows))
    names = ["lemma", "form"]
    names.insert(place, "tags")
    return names, lines


def _header(cells: list[str]) -> list[str] | None:
    """Two known names settle the third."""
    names = [_COLUMNS.get(cell.lower().replace("_", " "), "") for cell in cells]
    unnamed = {"lemma", "form", "tags"} - set(names)
    if (
        len(cells) == 3
        and len(unnamed) == names.count("") == 1
        and not _TAG_LIKE.fullmatch(cells[names.index("")])
    ):
        names[names.index("")] = unnamed.pop()
    return names if sorted(names) in (["form", "lemma", "tags"], ["lemma", "tags"]) else None


def _cells(text: str) -> list[str]:
    cells = (cell.strip() for cell in text.rstrip().split("\t"))
    return [
        cell[1:-1].replace('""', '"').strip() if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell
        for cell in cells
    ]
