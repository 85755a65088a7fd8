"""JSON records, one for each row: as JSON Lines, or in a list."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ....utils.errors import UserError
from ....utils.storage.paths import Location
from ....utils.text import text_blocks
from .columns import Columns, choose_columns, mask_column
from .json_stream import JsonStream, Values, as_captions, as_text, parse_json, section
from .rows import NotAListing, Options, Reading, Rows, counted_from

_MASK_KEY = r'(?i)"[\W_]*(loss[\W_]*mask|mask|mask[\W_]*path|mask[\W_]*file[\W_]*name)[\W_]*"\s*:'


def record_list(path: Location, options: Options, key: str | None) -> Reading:
    """The list under `key`, or the document itself."""
    columns, _ = _columns(path, section(path, key), options)

    def read(rows: Rows) -> None:
        skipped: list[str] = []
        columns.add_rows(rows, _rows(section(path, key, skipped), columns, options))
        if skipped:
            rows.notes.append(f"Read the list '{key}' of {path.name}, and not: {', '.join(skipped)}.")

    return Reading(columns.layout, read)


def record_sequence(path: Location, options: Options, one_on_each_line: bool) -> Reading:
    """Records that follow each other, with no list around them."""

    def records() -> Values:
        stream = JsonStream(path)
        while stream.peek():
            yield stream.place, stream.value()

    columns, caption = _columns(path, records(), options)
    if one_on_each_line:
        return Reading(columns.layout, partial(_read_lines, path, columns, isinstance(caption, list)))
    return Reading(columns.layout, lambda rows: columns.add_rows(rows, _rows(records(), columns, options)))


def _columns(path: Location, records: Values, options: Options) -> tuple[Columns, Any]:
    """The keys to read, and the first caption. The next few records make up for a bare first."""
    place, first = next(records, ("", None))
    if not isinstance(first, dict):
        raise NotAListing(f"{path} has no samples: expected records with a file and a caption.")
    try:
        columns = choose_columns(list(first), options, place, json=True)
    except UserError:
        for _, record in islice(records, 100):
            first |= record if isinstance(record, dict) else {}
        columns = choose_columns(list(first), options, place, json=True)
    # Any later record may have a mask.
    return replace(columns, roles={"mask": "mask"} | columns.roles), first[columns.roles["caption"]]


def _read_lines(path: Location, columns: Columns, caption_lists: bool, rows: Rows) -> None:
    """Arrow reads each block whose records are shaped like the first; Python reads any other."""
    caption = pa.list_(pa.string()) if caption_lists else pa.string()
    types = {"caption": caption, "width": pa.float64(), "height": pa.float64()}
    schema = pa.schema({key: types.get(role, pa.string()) for role, key in columns.roles.items()})
    for first, block in text_blocks(path):
        where = counted_from(first, f"{path}, line")
        if values := _read_uniform(block, columns, schema):
            columns.add(rows, values, where)
        else:
            lines = ((where(n), line.strip().removesuffix(",")) for n, line in enumerate(block.split("\n")))
            records = ((place, parse_json(text, place)) for place, text in lines if text)
            columns.add_rows(rows, _rows(records, columns, rows.options))


def _read_uniform(block: str, columns: Columns, schema: pa.Schema) -> dict[str, pa.Array] | None:
    data = block.encode()
    # Arrow would take several records on a line, or one over several, and lose count of the lines.
    if not block.startswith("{") or block.count("}\n{") != (count := block.count("\n")) - 1:
        return None
    if pc.match_substring_regex(pa.scalar(block, pa.string()), _MASK_KEY).as_py():
        return None  # its spelling and its type may differ from record to record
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


def _rows(records: Values, columns: Columns, options: Options) -> Iterator[list[Any]]:
    """Each record's place, then its value for each role. Records may differ in their keys."""
    known: dict[tuple[str, ...], dict[str, str]] = {}
    for place, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{place}: expected a record in braces, with a file and a caption.")
        if not record:
            continue
        if (roles := known.get(keys := tuple(record))) is None:
            roles = _roles(keys, columns, options, place)
            mask = mask_column([key for key in keys if key != roles["caption"]])
            roles = known[keys] = roles | {"mask": mask or ""}
        row: list[Any] = [place]
        for role in columns.roles:
            value = record.get(roles.get(role))
            if role == "mask" and not isinstance(value, str | None):
                value = "(not a path)" if value else None  # such as an outline, or a flag
            row.append(
                as_captions(value, place) if role == "caption" else as_text(value, f"the {role}", place)
            )
        yield row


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
