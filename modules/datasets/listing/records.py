"""JSON records, one for each row: as JSON Lines, or in a list."""

import re
from collections.abc import Iterator, Mapping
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
from .cells import lists_as_text
from .columns import Columns, choose_columns, mask_column, note_columns
from .json_stream import JsonStream, Values, as_captions, as_text, parse_json, section
from .rows import NotAListing, Options, Reading, Rows, counted_from
from .span_columns import SPAN_ROLES, TELLING_WORDS, span_roles

_MASK_KEY = r'(?i)"[\W_]*(loss[\W_]*mask|mask|mask[\W_]*path|mask[\W_]*file[\W_]*name)[\W_]*"\s*:'
_TELLING_KEY = rf'(?i)({"|".join(TELLING_WORDS)})[\w ()-]*"\s*:'


def record_list(path: Location, options: Options, key: str | None) -> Reading:
    """The list under `key`, or the document itself."""
    columns, _ = _columns(path, section(path, key), options)

    def read(rows: Rows) -> None:
        skipped: list[str] = []
        _add_records(section(path, key, skipped), columns, rows)
        if skipped:
            rows.notes.append(f"Read the list '{key}' of {path.name}, and not: {', '.join(skipped)}.")

    return Reading(columns.layout, read)


def record_sequence(path: Location, options: Options, one_on_each_line: bool) -> Reading:
    """Records that follow each other, with no list around them."""

    def records() -> Values:
        stream = JsonStream(path)
        while stream.peek():
            yield stream.place, stream.value()

    columns, first = _columns(path, records(), options)
    if one_on_each_line:
        return Reading(columns.layout, partial(_read_lines, path, columns, first))
    return Reading(columns.layout, lambda rows: _add_records(records(), columns, rows))


def part_of(record: Mapping[str, Any], roles: Mapping[str, str], place: str) -> dict[str, str] | None:
    """A record's cell for each of these span roles, as a CSV would hold it."""
    if not roles:
        return None
    cells = ((role, record[key]) for role, key in roles.items())
    return {role: as_text(cell, role, place) if isinstance(cell, str) else repr(cell) for role, cell in cells}


def _columns(path: Location, records: Values, options: Options) -> tuple[Columns, dict[str, Any]]:
    """The keys to read, and the first record. The next few records make up for a bare first."""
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
    return replace(columns, roles={"mask": "mask"} | columns.roles), first


def _read_lines(path: Location, columns: Columns, sample: Mapping[str, Any], rows: Rows) -> None:
    """Arrow reads each block whose records are shaped like the first; Python reads any other."""
    caption = pa.list_(pa.string()) if isinstance(sample[columns.roles["caption"]], list) else pa.string()
    types = {"caption": caption} | dict.fromkeys(("cut", "crop"), pa.list_(pa.float64()))
    types |= dict.fromkeys(("width", "height", "start", "end", "duration"), pa.float64())
    schema = pa.schema({key: types.get(role, pa.string()) for role, key in columns.roles.items()})
    for first, block in text_blocks(path):
        where = counted_from(first, f"{path}, line")
        if values := _read_uniform(block, columns, schema):
            columns.add(rows, values, where)
        else:
            lines = ((where(n), line.strip().removesuffix(",")) for n, line in enumerate(block.split("\n")))
            records = ((place, parse_json(text, place)) for place, text in lines if text)
            _add_records(records, columns, rows)


def _read_uniform(block: str, columns: Columns, schema: pa.Schema) -> dict[str, pa.Array] | None:
    data = block.encode()
    # Arrow would take several records on a line, or one over several, and lose count of the lines.
    if not block.startswith("{") or block.count("}\n{") != (count := block.count("\n")) - 1:
        return None
    if _has_other_keys(block, columns):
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
            lists = {role: lists_as_text(values[role]) for role in ("cut", "crop") if role in values}
            return values | lists
    return None


def _has_other_keys(block: str, columns: Columns) -> bool:
    """Whether a record has a mask, whose spelling and type vary, or a telling key that the first lacks."""
    text = pa.scalar(block, pa.string())
    if not pc.match_substring_regex(text, f"{_MASK_KEY}|{_TELLING_KEY}").as_py():
        return False
    known = sum(block.count(f'"{key}":') for key in columns.header if re.search(_TELLING_KEY, f'{key}":'))
    has_mask = pc.match_substring_regex(text, _MASK_KEY).as_py()
    return bool(has_mask or pc.count_substring_regex(text, _TELLING_KEY).as_py() != known)


def _add_records(records: Values, columns: Columns, rows: Rows) -> None:
    plain = {role: key for role, key in columns.roles.items() if role not in SPAN_ROLES}
    found = _rows(records, replace(columns, roles=plain), rows)
    replace(columns, roles=plain | {"part": ""}, header=()).add_rows(rows, found)


def _rows(records: Values, columns: Columns, rows: Rows) -> Iterator[list[Any]]:
    """Each record's place, its value for each role, and its part of the file. Their keys may differ."""
    known: dict[tuple[str, ...], tuple[dict[str, str], dict[str, str]]] = {}
    for place, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{place}: expected a record in braces, with a file and a caption.")
        if not record:
            continue
        if (found := known.get(keys := tuple(record))) is None:
            roles = _roles(keys, columns, rows.options, place)
            others = [key for key in keys if key != roles["caption"]]
            found = known[keys] = roles | {"mask": mask_column(others) or ""}, span_roles(others)
            note_columns(rows, keys, [*found[0].values(), *found[1].values()])
        roles, spans = found
        row: list[Any] = [place]
        for role in columns.roles:
            value = record.get(roles.get(role))
            if role == "mask" and not isinstance(value, str | None):
                value = "(not a path)" if value else None  # such as an outline, or a flag
            row.append(
                as_captions(value, place) if role == "caption" else as_text(value, f"the {role}", place)
            )
        row.append(part_of(record, spans, place))
        yield row


def _roles(keys: tuple[str, ...], columns: Columns, options: Options, place: str) -> dict[str, str]:
    """The keys to read in one record: the first record's where it has them, else its own."""
    has_file = columns.roles["file"] in keys
    if has_file and all(columns.roles.get(role, keys[0]) in keys for role in ("caption", "rejected")):
        return columns.roles
    try:
        own = choose_columns(keys, options, place, json=True)
    except UserError:
        if has_file:  # The record has no caption or no rejected file, and is reported as such.
            return columns.roles
        raise
    if own.file_is_id != columns.file_is_id or (own.layout == "pairs") != (columns.layout == "pairs"):
        raise UserError(f"{place}: this record has no '{columns.roles['file']}'.")
    return own.roles
