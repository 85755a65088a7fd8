"""CSV and its relatives.

Arrow reads each block that is strict CSV with full rows. Any other block goes through the parser here,
which accepts untidy rows and names the line of a broken one; Arrow would misread stray quotes in silence.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ....utils.errors import UserError
from ....utils.text import text_blocks
from .arrays import strings
from .columns import Columns, choose_columns, fold, is_file_column
from .files import is_media, mentions_media
from .rows import NotAListing, Options, Reading, Rows

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_QUOTED_LINES = 2000
"""How far past a block's end an open quote is followed."""


@dataclass(frozen=True)
class _Table:
    path: Path
    delimiter: str
    header: list[str]
    header_line: int
    """0 if the file has no header."""
    columns: Columns

    @property
    def positions(self) -> dict[str, int]:
        return {role: self.header.index(column) for role, column in self.columns.roles.items()}


def delimited(path: Path, options: Options) -> Reading:
    table = _find_header(path, options)
    return Reading(table.columns.layout, partial(_read, table))


def _find_header(path: Path, options: Options) -> _Table:
    _, block = next(text_blocks(path), (1, ""))
    named_as_table = path.suffix.lower() in (".csv", ".tsv")
    # A caption such as "video, text, logo" looks like a header too.
    lines = block.split("\n") if named_as_table or mentions_media(block) else []
    filled = ((number, text) for number, text in enumerate(lines, 1) if text.strip())
    errors: list[tuple[int, UserError]] = []
    for number, text in islice(filled, _HEADER_WITHIN_LINES):
        splits = {delimiter: _cells(text, delimiter) for delimiter in _DELIMITERS}
        for delimiter, cells in sorted(splits.items(), key=lambda item: -len(item[1])):
            if len(cells) > 1 and any(map(is_file_column, cells)):
                try:
                    columns = choose_columns(cells, options, f"{path}, line {number}")
                except UserError as error:  # It may be a title that mentions a file column.
                    errors.append((len(cells), error))
                else:
                    return _Table(path, delimiter, cells, number, columns)
        if first := next((d for d, cells in splits.items() if len(cells) > 1 and is_media(cells[0])), None):
            if named_as_table and len(splits[first]) == 2 and not any(map(str.strip, lines[: number - 1])):
                header = ["path", "caption"]
                return _Table(path, first, header, 0, choose_columns(header, options, str(path), json=True))
            break
    if errors:
        raise max(errors, key=lambda item: item[0])[1]
    raise NotAListing(
        f"{path}: found no 'a.mp4|||caption' lines, and no header with a caption column and a file column "
        "(file_name, path, video_path, video or videoid)."
    )


def _cells(line: str, delimiter: str) -> list[str]:
    """The cells of one line, less empty ones at the end. No cells if its quotes do not pair."""
    try:
        cells = [cell.strip() for cell in next(_records(line + "\n", 1, delimiter, Path()))[1]]
    except UserError:
        return []
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _read(table: _Table, rows: Rows) -> None:
    if not table.header_line:
        rows.note(f"{table.path.name} has no header: read its two columns as file and caption.")
    for line, block, strict in _record_blocks(table, rows):
        values = (strict and _read_strict(table, block)) or _read_untidy(table, block, line, rows)
        table.columns.add(rows, values, partial(_where, table, block, line))


def _record_blocks(table: _Table, rows: Rows) -> Iterator[tuple[int, str, bool]]:
    """The text below the header, in blocks of whole records, and whether each is strict."""
    held, held_line = "", 1
    for line, block in text_blocks(table.path):
        if line == 1 and table.header_line:
            *above, _, block = block.split("\n", table.header_line)
            rows.count("Title lines skipped above the header", sum(bool(fold(text)) for text in above))
            line += table.header_line
        if held:
            line, block, held = held_line, held + block, ""
        strict = _is_strict(block, table.delimiter)
        if not strict and (cut := _last_open_record(block, table.delimiter)) < len(block):
            block, held, held_line = block[:cut], block[cut:], line + block.count("\n", 0, cut)
            strict = _is_strict(block, table.delimiter)
        yield line, block, strict
    if held:
        yield held_line, held, False


def _is_strict(block: str, delimiter: str) -> bool:
    """Whether each quote that opens a cell is closed, with no text or padding around the two."""
    end = re.escape(delimiter) + r"\n"
    pattern = rf'^(?:(?:"(?:[^"]|"")*"| *(?:[^ "{end}][^{end}]*)?)[{end}])*$'
    return '"' not in block or bool(pc.match_substring_regex(strings([block]), pattern)[0].as_py())


def _last_open_record(block: str, delimiter: str) -> int:
    """Where the record starts whose quoted cell runs past the block's end, or else the block's length."""
    separator = re.escape(delimiter)
    cell = rf'(?: *+"(?:[^"]++|"")*+"| *+(?!"))[^{separator}\n]*+'
    closed = re.match(rf"(?:{cell}(?:{separator}{cell})*+\n)*+", block)
    cut = closed.end() if closed else 0
    return cut if block.count("\n", cut) < _QUOTED_LINES else len(block)


def _read_strict(table: _Table, block: str) -> dict[str, pa.Array] | None:
    data = block.encode()
    names = [str(position) for position in range(len(table.header))]
    wanted = sorted({names[position] for position in table.positions.values()})
    with suppress(pa.ArrowInvalid):  # A row of another length.
        found = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(delimiter=table.delimiter, newlines_in_values=True),
            csv.ConvertOptions(include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())),
        )
        values = {role: found[names[position]].combine_chunks() for role, position in table.positions.items()}
        header_again = pc.equal(pc.utf8_trim_whitespace(values["file"]), table.columns.roles["file"])
        return None if pc.any(header_again).as_py() else values
    return None


def _read_untidy(table: _Table, block: str, line: int, rows: Rows) -> dict[str, pa.Array]:
    found = [cells for _, cells in _data_records(table, block, line, rows)]
    return {role: strings([cells[at] for cells in found]) for role, at in table.positions.items()}


def _where(table: _Table, block: str, line: int, index: int) -> str:
    number, _ = next(islice(_data_records(table, block, line, None), index, None))
    return f"{table.path}, line {number}"


def _data_records(table: _Table, block: str, line: int, rows: Rows | None) -> Iterator[tuple[int, list[str]]]:
    """Each data row's line number and cells, padded to the header's width."""
    width, positions = len(table.header), table.positions
    file, needed = positions["file"], 1 + max(positions["file"], positions["caption"])
    for number, cells in _records(block, line, table.delimiter, table.path):
        skipped = None
        if len(cells) != width:
            if not "".join(cells).strip():
                continue
            if len(cells) < width and cells[0].startswith("#") and not any(map(is_media, cells)):
                skipped = "Comment lines skipped"
            elif len(cells) < needed or "".join(cells[width:]).strip():
                raise UserError(
                    f"{table.path}, line {number}: expected {width} cells, but found {len(cells)}. "
                    f"Put double quotes around a caption that holds {table.delimiter!r} or a line break."
                )
            cells += [""] * (width - len(cells))
        if cells[file].strip() == table.header[file]:
            skipped = "Repeated headers skipped"
        if skipped is None:
            yield number, cells
        elif rows is not None:
            rows.count(skipped)


def _records(block: str, line: int, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    end = re.escape(delimiter) + r"\n"
    cell = re.compile(rf'(?: *"((?:[^"]++|"")*+)" *| *"((?:[^"\\\n]++|\\.)*+)" *|([^{end}]*+))([{end}])')
    position = 0
    while position < len(block):
        start, stop = position, block.index("\n", position)
        if block.find('"', start, stop) < 0:
            cells, position = block[start:stop].split(delimiter), stop + 1
        else:
            cells = []
            for match in cell.finditer(block, start):
                quoted, backslashed, plain, ending = match.groups()
                # Unquoted text may open with a quotation ("Hi" she said), but not with half of one.
                if plain and plain.lstrip(" ").startswith('"') and plain.count('"') % 2:
                    raise UserError(
                        f"{path}, line {line}: a double quote opens a cell and does not close it. "
                        'Within a quoted cell, write a quote as "".'
                    )
                if quoted is not None:
                    cells.append(quoted.replace('""', '"'))
                else:
                    cells.append(plain if backslashed is None else backslashed.replace('\\"', '"'))
                if ending == "\n":
                    position = match.end()
                    break
        yield line, cells
        line += block.count("\n", start, position)
