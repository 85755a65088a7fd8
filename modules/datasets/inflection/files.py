"""Finds the files of inflection data, and reads each in its layout."""

import re

from ....utils.errors import UserError
from ....utils.storage.paths import Location, in_order
from ....utils.text import read_text
from ..listing.rows import SPLIT_NAMES
from .examples import Example, Row, checked_row, lines_of
from .pairs import read_pair, source_forms
from .table import HEADER_LINES, table_rows


def find_splits(path: Location) -> dict[str, Location]:
    """The file of each split in a folder, such as `german-train` or `dev.src`."""
    found: dict[str, list[Location]] = {}
    for file in in_order(path.iterdir()):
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


def read_examples(path: Location) -> list[Row]:
    """A table, or a pair of files given by either of them or by their stem."""
    if path.suffix.lower() in (".src", ".tgt"):
        return read_pair(*(_with_suffix(path.with_suffix(""), suffix) for suffix in (".src", ".tgt")))
    if not path.exists() and _with_suffix(path, ".src").exists():
        return read_pair(*(_with_suffix(path, suffix) for suffix in (".src", ".tgt")))
    return list(table_rows(lines_of(read_text(path), str(path)), needs_form=True))


def parse_inputs(text: str, name: str) -> list[Row]:
    """Lines to inflect: `lemma<TAB>tags`, a table whose forms are ignored, or those of a `.src` file."""
    lines = lines_of(text, name)
    is_table = any("\t" in line.text.strip() for line in lines[:HEADER_LINES])
    if name.lower().endswith(".src") or (not is_table and re.search(r"<\S+>", lines[0].text)):
        return [checked_row(line, Example(source_forms(line), (), " ")) for line in lines]
    return list(table_rows(lines, needs_form=False))


def _with_suffix(stem: Location, suffix: str) -> Location:
    options = [stem.with_name(stem.name + ending) for ending in (suffix, suffix.upper())]
    return next((path for path in options if path.exists()), options[0])
