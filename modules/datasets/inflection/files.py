"""Reads the two layouts of inflection data."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ....utils.errors import UserError
from ....utils.text import read_text
from ..listing.rows import SPLIT_NAMES
from .examples import Example, Form

MAX_TOKENS = 1000  # in one line; attention's memory grows with its square
MAX_FORMS = 16
HEADER_LINES = 5  # a header is looked for this far down, below a title

_COLUMNS = {
    **dict.fromkeys(("lemma", "source", "lexeme"), "lemma"),
    **dict.fromkeys(("form", "target", "inflected", "inflection", "inflected form", "word form"), "form"),
    **dict.fromkeys(("tags", "tag", "features", "feats", "msd"), "tags"),
}


class Line(NamedTuple):
    place: str  # such as "train.tsv, line 7"
    text: str


class Row(NamedTuple):
    line: Line
    example: Example


def find_splits(path: Path) -> dict[str, Path]:
    """The file of each split in a folder, such as `german-train` or `dev.src`."""
    found: dict[str, list[Path]] = {}
    for file in sorted(path.iterdir()):
        words = re.findall("[a-z]+", file.name.lower())
        splits = {(SPLIT_NAMES | {"trn": "train", "tst": "test"}).get(word) for word in words} - {None}
        if file.is_file() and file.name[0] != "." and file.suffix.lower() != ".tgt" and len(splits) == 1:
            found.setdefault(str(splits.pop()), []).append(file)
    for split, files in found.items():
        if len(files) > 1:
            names = ", ".join(file.name for file in files[:4])
            raise UserError(f"{path} has several '{split}' files ({names}). Give the one to use")
    if not found:
        raise UserError(f"{path} has no file with train, dev or test in its name. Give the file to use")
    return {split: files[0] for split, files in found.items()}


def read_examples(path: Path) -> list[Row]:
    """A table, or a pair of files given by either of them or by their stem."""
    if path.suffix.lower() in (".src", ".tgt"):
        return _read_pair(*(_with_suffix(path.with_suffix(""), suffix) for suffix in (".src", ".tgt")))
    if not path.exists() and _with_suffix(path, ".src").exists():
        return _read_pair(*(_with_suffix(path, suffix) for suffix in (".src", ".tgt")))
    return list(_table(_lines(read_text(path), str(path)), needs_form=True))


def parse_inputs(text: str, name: str) -> list[Row]:
    """Lines to inflect: `lemma<TAB>tags`, a table whose forms are ignored, or those of a `.src` file."""
    lines = _lines(text, name)
    is_table = any("\t" in line.text.strip() for line in lines[:HEADER_LINES])
    if name.lower().endswith(".src") or (not is_table and re.search(r"<\S+>", lines[0].text)):
        return [Row(line, _checked(Example(_forms(line), (), " "), line)) for line in lines]
    return list(_table(lines, needs_form=False))


def _lines(text: str, name: str) -> list[Line]:
    numbered = enumerate(text.split("\n"), 1)
    if lines := [Line(f"{name}, line {number}", line) for number, line in numbered if line.strip()]:
        return lines
    raise UserError(f"{name} is empty")


def _table(lines: list[Line], needs_form: bool) -> Iterator[Row]:
    columns, lines = _columns(lines)
    for line in lines:
        cells = _cells(line.text)
        names = ["lemma", "tags"] if len(cells) == 2 and not needs_form else columns
        if len(cells) != len(names) or (needs_form and "form" not in names):
            wanted = "<TAB>".join(columns if "form" in columns else ("lemma", "form", "tags"))
            raise UserError(
                f"{line.place}: expected {'' if needs_form else 'lemma<TAB>tags or '}{wanted}, "
                f"but found {len(cells)} column{'s' * (len(cells) != 1)}"
            )
        row = dict(zip(names, cells, strict=True))
        tags = _tags(row["tags"])
        for name, value in {
            "lemma": row["lemma"],
            "form": not needs_form or row["form"],
            "tags": tags,
        }.items():
            if not value:
                raise UserError(f"{line.place}: the column '{name}' is empty")
        target = tuple(row["form"]) if needs_form else ()
        yield Row(line, _checked(Example((Form(tags, tuple(row["lemma"])),), target), line))


def _columns(lines: list[Line]) -> tuple[list[str], list[Line]]:
    """The columns' order, and the lines below any header."""
    for index, line in enumerate(lines[:HEADER_LINES]):
        names = [_COLUMNS.get(cell.lower().replace("_", " "), "") for cell in _cells(line.text)]
        if sorted(names) in (["form", "lemma", "tags"], ["lemma", "tags"]):
            if index + 1 == len(lines):
                raise UserError(f"{line.place}: there is nothing below this header")
            return names, [above for above in lines[:index] if len(_cells(above.text)) > 1] + lines[
                index + 1 :
            ]
    # Some years of the shared task put the tags second.
    rows = [cells for line in lines[:200] if len(cells := _cells(line.text)) == 3]
    second, third = (sum(";" in cells[column] for cells in rows) for column in (1, 2))
    return ["lemma", "tags", "form"] if second > third else ["lemma", "form", "tags"], lines


def _cells(text: str) -> list[str]:
    cells = (cell.strip() for cell in text.rstrip().split("\t"))
    return [
        cell[1:-1].replace('""', '"').strip() if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell
        for cell in cells
    ]


def _tags(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(";"))))


def _with_suffix(stem: Path, suffix: str) -> Path:
    options = [stem.with_name(stem.name + ending) for ending in (suffix, suffix.upper())]
    return next(filter(Path.exists, options), options[0])


def _read_pair(source: Path, target: Path) -> list[Row]:
    texts = [read_text(path).rstrip() for path in (source, target)]
    sources, targets = _lines(texts[0], str(source)), _lines(texts[1], str(target))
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
    return [
        Row(line, _checked(Example(_forms(line), tuple(partner.text.split()), " "), line))
        for line, partner in zip(sources, targets, strict=True)
    ]


def _forms(line: Line) -> tuple[Form, ...]:
    """Tokens in angle brackets are tags, and `#` starts the next source form."""
    forms: list[tuple[list[str], list[str]]] = [([], [])]
    for token in line.text.split():
        if token == "#":
            forms.append(([], []))
        elif len(token) > 2 and token[0] + token[-1] == "<>":
            forms[-1][0].extend(_tags(token[1:-1]))
        elif len(token) > 1 and (token[0] == "<" or token[-1] == ">"):
            raise UserError(f"{line.place}: '{token[:40]}' is not a whole tag, such as <PST>")
        else:
            forms[-1][1].append(token)
    if not any(characters for _, characters in forms):
        raise UserError(f"{line.place}: has no characters to inflect")
    return tuple(Form(tuple(tags), tuple(characters)) for tags, characters in forms if tags or characters)


def _checked(example: Example, line: Line) -> Example:
    if example.length > MAX_TOKENS:
        raise UserError(f"{line.place}: has {example.length:,} tokens, over the limit of {MAX_TOKENS:,}")
    if len(example.sources) > MAX_FORMS:
        raise UserError(f"{line.place}: has {len(example.sources)} forms, over the limit of {MAX_FORMS}")
    return example
