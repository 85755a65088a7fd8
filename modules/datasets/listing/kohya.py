"""Folders named as kohya's trainers have them: `10_zxq robot` is ten repeats, and a caption."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ....utils.errors import UserError
from .files import is_media, printable
from .rows import Rows
from .walk import Folder

MAX_REPEATS = 10_000
_MAX_DETECTED = 300  # a larger number is more likely a year, a date or a resolution
_NAME = re.compile(r"([0-9]+)_(.*\S.*)")
# A date, words without a letter, or a camera's folder such as `100_PANA`.
_OTHER_NAME = re.compile(r"\d+_\d+([-_. ].*)?|[\d\W_]+|\d{3}_[A-Z0-9]{4}")
_FOLDERS_SHOWN = 5


class Concept(NamedTuple):
    repeats: int
    caption: str


def find_concepts(folders: Sequence[Folder], rows: Rows) -> dict[str, Concept]:
    """The concept of each folder that is a kohya folder or lies in one, by prefix.

    Neighbours are judged together, since `10_outro` is no concept beside `09_credits`.
    """
    if rows.options.layout not in (None, "kohya"):
        return {}
    filled = {up for f in folders if any(map(is_media, f.files)) for up in _and_above(f.prefix)}
    neighbours: dict[str | None, dict[str, re.Match[str]]] = defaultdict(dict)
    for folder in folders:
        if folder.prefix in filled and (match := _NAME.fullmatch(printable(folder.name))):
            neighbours[_and_above(folder.prefix)[1] if folder.prefix else None][folder.prefix] = match
    found: dict[str, Concept] = {}
    for group in neighbours.values():
        if rows.options.layout == "kohya" or _are_repeats(list(group.values())):
            found |= {prefix: _concept(match) for prefix, match in group.items()}
        elif not any(note.startswith("Numbers") for note in rows.notes):
            rows.notes.append(
                f"Numbers before folder names, as in '{next(iter(group.values()))[0]}', were taken for "
                "an order or a date. If they are repeats, set 'layout: kohya'."
            )
    if rows.options.layout == "kohya" and not found:
        raise UserError(f"{folders[0].path} has no media in folders such as '10_zxq robot' (layout: kohya).")
    if found:
        shown = ", ".join(f"'{c.caption}' x {c.repeats}" for c in list(found.values())[:_FOLDERS_SHOWN])
        more = f" and {len(found) - _FOLDERS_SHOWN:,} more" * (len(found) > _FOLDERS_SHOWN)
        rows.notes.append(
            f"Folder names give repeats, and the caption of files without one: {shown}{more}. "
            "If they mean something else, set 'layout: sidecars'."
        )
    nearest = ((f, next((found[up] for up in _and_above(f.prefix) if up in found), None)) for f in folders)
    return {folder.prefix: concept for folder, concept in nearest if concept}


def may_be_concept(name: str) -> bool:
    """By the folder's own name, whatever its neighbours are called."""
    return (match := _NAME.fullmatch(name)) is not None and _are_repeats([match])


def _are_repeats(names: Sequence[re.Match[str]]) -> bool:
    numbers = sorted(int(name[1]) for name in names)
    if numbers[-1] > _MAX_DETECTED or any(n[0][0] == "0" or _OTHER_NAME.fullmatch(n[0]) for n in names):
        return False
    # 1, 2, 3, ... count the folders, even with a few missing.
    is_distinct = len(set(numbers)) == len(numbers)
    return not (len(numbers) > 2 and is_distinct and numbers[-1] - numbers[0] + 1 <= 1.25 * len(numbers))


def _concept(name: re.Match[str]) -> Concept:
    if not 1 <= int(name[1]) <= MAX_REPEATS:
        raise UserError(f"The folder '{name[0]}': repeats run from 1 to {MAX_REPEATS:,}. Rename it.")
    return Concept(int(name[1]), unicodedata.normalize("NFC", name[2].strip()))


def _and_above(prefix: str) -> list[str]:
    """`a/b/`, `a/` and the top's empty prefix."""
    parts = prefix.split("/")[:-1]
    return ["".join(f"{part}/" for part in parts[:depth]) for depth in range(len(parts), -1, -1)]
