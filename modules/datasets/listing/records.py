"""JSON records, one for each row: as JSON Lines, or in a list."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from ....utils.errors import UserError
from ....utils.text import text_blocks
from .columns import Columns, choose_columns
from .json_stream import as_captions, as_text, parse_json
from .rows import BATCH_ROWS, NotAListing, Options, Rows


def record_columns(path: Path, records: Iterator[tuple[int, Any]], options: Options) -> tuple[Columns, bool]:
    """The keys to read, and whether captions come as lists. The next few records make up for a bare first."""
    line, first = next(records, (1, None))
    if not isinstance(first, dict):
        raise NotAListing(f"{path} has no samples: expected records with a file and a caption.")
    place = f"{path}, line {line}"
    try:
        columns = choose_columns(list(first), options, place, json=True)
    except UserError:
        for _, record in islice(records, 100):
            first |= record if isinstance(record, dict) else {}
        columns = choose_columns(list(first), options, place, json=True)
    return columns, isinstance(first[columns.roles["caption"]], list)


def read_lines(path: Path, columns: Columns, caption_lists: bool, rows: Rows) -> None:
    """Arrow reads each block whose records are shaped like the first; Python reads any other."""
    types = {"width": pa.float64(), "height": pa.float64()}
    if caption_lists:
        types["caption"] = pa.list_(pa.string())
    schema = pa.schema({key: types.get(role, pa.string()) for role, key in columns.roles.items()})
    for line, block in text_blocks(path):
        if values := _read_uniform(block, columns, schema):
            columns.add(rows, values, partial(_where, path, line))
        else:
            records = ((n, parse_json(text, f"{path}, line {n}")) for n, text in _filled_lines(block, line))
            add_records(path, columns, records, rows)


def add_records(path: Path, columns: Columns, records: Iterable[tuple[int, Any]], rows: Rows) -> None:
    """Add parsed records, each with its line number. They may differ in their keys."""
    values: dict[str, list[Any]] = {role: [] for role in columns.roles}
    lines: list[int] = []
    known: dict[tuple[str, ...], dict[str, str]] = {}

    def flush() -> None:
        types = {"caption": pa.list_(pa.string())}
        arrays = {role: pa.array(column, types.get(role, pa.string())) for role, column in values.items()}
        columns.add(rows, arrays, lambda index: f"{path}, line {lines[index]}")
        for column in (lines, *values.values()):
            column.clear()

    for line, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {line}: expected a record in braces, with a file and a caption.")
        if not record:
            continue
        if (roles := known.get(keys := tuple(record))) is None:
            roles = known[keys] = _roles(keys, columns, rows.options, f"{path}, line {line}")
        try:
            for role, column in values.items():
                value = record.get(roles.get(role))
                column.append(as_captions(value) if role == "caption" else as_text(value, f"the {role}"))
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}.") from None
        lines.append(line)
        if len(lines) == BATCH_ROWS:
            flush()
    flush()


def _roles(keys: tuple[str, ...], columns: Columns, options: Options, place: str) -> dict[str, str]:
    """The keys to read in one record: the first record's where it has them, else its own."""
    has_file = columns.roles["file"] in keys
    if has_file and columns.roles["caption"] in keys:
        return columns.roles
    try:
        own = choose_columns(keys, options, place, json=True)
    except UserError:
        if has_file:  # The record has no caption, and is reported as such.
            return columns.roles
        raise
    if own.file_is_id != columns.file_is_id:
        raise UserError(f"{place}: this record has no '{columns.roles['file']}'.")
    return own.roles


def _read_uniform(block: str, columns: Columns, schema: pa.Schema) -> dict[str, pa.Array] | None:
    data = block.encode()
    # Arrow would take several records on a line, or one over several, and lose count of the lines.
    if not block.startswith("{") or block.count("}\n{") != (count := block.count("\n")) - 1:
        return None
    with suppress(pa.ArrowInvalid):
        table = pyarrow.json.read_json(
            pa.py_buffer(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
        values = {role: table[key].combine_chunks() for role, key in columns.roles.items()}
        if len(table) == count and not values["file"].null_count and not values["caption"].null_count:
            return values
    return None


def _filled_lines(block: str, first: int) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(block.split("\n"), first):
        if text := line.strip().removesuffix(","):
            yield number, text


def _where(path: Path, first: int, index: int) -> str:
    return f"{path}, line {first + index}"
