"""The JSON Lines files of a prepared folder."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...utils.files import replacing, sync

Row = dict[str, Any]


def line(row: Row) -> bytes:
    """Text stays readable in an editor. What UTF-8 cannot hold becomes a JSON escape."""
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with replacing(path) as temporary:
        with temporary.open("wb") as file:
            file.writelines(map(line, rows))
        sync(temporary)


def read_rows(path: Path) -> Iterator[Row]:
    """Nothing if there is no such file. A last line that a kill cut short is left out."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(text) for text in file if text.endswith(b"\n"))
