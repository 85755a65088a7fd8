"""CSV and its relatives.

Arrow reads each block that is strict CSV with full rows. Any other block goes through the parser here,
which accepts untidy rows and names the line of a broken one; Arrow would misread stray quotes in silence.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ....utils.errors import UserError
from ....utils.storage.paths import Location
from ....utils.text import text_blocks
from .cells import matches
from .columns import Columns, choose_columns, fold, is_file_column
from .files import MEDIA_SUFFIXES, is_media, mentions_media, suffix_pattern
from .rows import NotAListing, Options, Reading, Rows, Where, batched

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_QUOTED_LINES = 2000
"""How far past a block's end an open quote is followed."""


def delimited(path: Location, options: Options) -> Reading:
    """Look for the header, and so for the delimiter."""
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
                    return Reading(columns.layout, _Table(path, delimiter, cells, number, columns).read)
        if first := next((d for d, cells in splits.items() if len(cells) > 1 and is_media(cells[0])), None):
            if named_as_table and len(splits[first]) == 2 and not any(map(str.strip, lines[: number - 1])):
                header = ["path", "caption"]
                columns = choose_columns(header, options, str(path), json=True)
                return Reading(columns.layout, _Table(path, first, header, 0, columns).read)
            break
    if errors:
        raise max(errors, key=lambda item: item[0])[1]
    raise NotAListing(
        f"{path}: found no 'a.mp4|||caption' lines, and no header with a caption column and a file column "
        "(file_name, path, video_path, video or videoid, or else chosen and rejected)."
    )


def _cells(line: str, delimiter: str) -> list[str]:
    """The cells of one line, less empty ones at the end. No cells if its quotes do not pair."""
    try:
        cells = [cell.strip() for cell in next(_records(line + "\n", 1, delimiter, ""))[1]]
    except UserError:
        return []
    while cells and not cells[-1]:
        cells.pop()
    return cells


@dataclass(frozen=True)
class _Table:
    path: Location
    delimiter: str
    header: list[str]
    header_line: int
    """0 if the file has no header."""
    columns: Columns

    def read(self, rows: Rows) -> None:
        if not self.header_line:
            rows.notes.append(f"{self.path.name} has no header: read its two columns as file and caption.")
        line, held = 1, ""
        for first, block in text_blocks(self.path):
            if first == 1:
                *above, block = block.split("\n", self.header_line)
                rows.count(
                    "Title lines skipped above the header", sum(bool(fold(text)) for text in above[:-1])
                )
                first += self.header_line
            line, block, held = first - held.count("\n"), held + block, ""
            if not self._add_strict(block, line, rows):
                cut = _last_open_record(block, self.delimiter)
                block, held = block[:cut], block[cut:]
                if not (held and self._add_strict(block, line, rows)):
                    self._add_untidy(block, line, rows)
                line += block.count("\n")
        self._add_untidy(held, line, rows)

    def _add_strict(self, block: str, line: int, rows: Rows) -> bool:
        """Add the block if Arrow can read it, and say whether it could."""
        if not _is_strict(block, self.delimiter):
            return False
        data, names = block.encode(), [str(position) for position in range(len(self.header))]
        wanted = {role: names[self.header.index(column)] for role, column in self.columns.roles.items()}
        types = dict.fromkeys(wanted.values(), pa.string())
        try:
            found = csv.read_csv(
                pa.py_buffer(data),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
                csv.ConvertOptions(include_columns=list(types), column_types=types),
            )
        except pa.ArrowInvalid:  # A row of another length.
            return False
        values = {role: found[name].combine_chunks() for role, name in wanted.items()}
        if pc.any(pc.equal(pc.utf8_trim_whitespace(values["file"]), self.columns.roles["file"])).as_py():
            return False  # The header again.
        places = cache(lambda: [place for place, *_ in self._rows(block, line, rows)])
        add = self._add if found.num_rows < block.count("\n") else self.columns.add  # a row of several lines
        add(rows, values, lambda index: places()[index])
        return True

    def _add_untidy(self, block: str, line: int, rows: Rows) -> None:
        for where, values in batched(self._rows(block, line, rows)):
            self._add(rows, dict(zip(self.columns.roles, values, strict=True)), where)

    def _add(self, rows: Rows, values: Mapping[str, pa.Array], where: Where) -> None:
        """Two stray quotes make sound CSV, in which one caption holds all the rows between them."""
        captions, separator = values["caption"], re.escape(self.delimiter)
        if self.columns.file_is_id:  # a line with as many cells as the header, or as precede the caption
            before = self.header.index(self.columns.roles["caption"]) or len(self.header) - 1
            row = rf"\n[^\s{separator}]+{separator}\S" + rf"[^\n]*{separator}" * (before - 1)
        else:
            row = rf"\n[^\n]*{suffix_pattern(MEDIA_SUFFIXES)} *{separator}"
            row += rf"|\n[^\n]*{separator}[^\n{separator}]*{suffix_pattern(MEDIA_SUFFIXES)} *(\n|$)"
            row += rf"|{separator}[^\n{separator}]*{suffix_pattern(MEDIA_SUFFIXES)} *\n"
        if len(found := np.flatnonzero(matches(captions, row))):
            what = "Captions that seem to hold other rows, which a stray double quote has swallowed"
            rows.warn(what, where(int(found[0])), len(found))
        self.columns.add(rows, values, where)

    def _rows(self, block: str, line: int, rows: Rows) -> Iterator[list[str]]:
        """Each data row's place, then its cell for each role."""
        width = len(self.header)
        positions = {role: self.header.index(column) for role, column in self.columns.roles.items()}
        file, needed = positions["file"], 1 + max(positions["file"], positions["caption"])
        for place, cells in _records(block, line, self.delimiter, str(self.path)):
            if len(cells) != width:
                if not "".join(cells).strip():
                    continue
                if len(cells) < width and cells[0].startswith("#") and not any(map(is_media, cells)):
                    rows.count("Comment lines skipped")
                    continue
                if len(cells) < needed or "".join(cells[width:]).strip():
                    raise UserError(
                        f"{place}: expected {width} cells, but found {len(cells)}. "
                        f"Put double quotes around a caption that holds {self.delimiter!r} or a line break."
                    )
                cells += [""] * (width - len(cells))
            if cells[file].strip() == self.header[file]:
                rows.count("Repeated headers skipped")
            else:
                yield [place, *map(cells.__getitem__, positions.values())]


def _is_strict(block: str, delimiter: str) -> bool:
    """Whether each quote that opens a cell is closed, with no text or padding around the two."""
    end = re.escape(delimiter) + r"\n"
    pattern = rf'^(?:(?:"(?:[^"]|"")*"| *(?:[^ "{end}][^{end}]*)?)[{end}])*$'
    return '"' not in block or bool(pc.match_substring_regex(pa.scalar(block, pa.string()), pattern).as_py())


def _last_open_record(block: str, delimiter: str) -> int:
    """Where the record starts whose quoted cell runs past the block's end, or else the block's length."""
    separator = re.escape(delimiter)
    cell = rf'(?: *+"(?:[^"]++|"")*+"| *+(?!"))[^{separator}\n]*+'
    closed = re.match(rf"(?:{cell}(?:{separator}{cell})*+\n)*+", block)
    cut = closed.end() if closed else 0
    return cut if block.count("\n", cut) < _QUOTED_LINES else len(block)


def _records(block: str, line: int, delimiter: str, file: str) -> Iterator[tuple[str, list[str]]]:
    """The place and the cells of each record."""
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
                        f"{file}, line {line}: a double quote opens a cell and does not close it. "
                        'Within a quoted cell, write a quote as "".'
                    )
                if quoted is not None:
                    cells.append(quoted.replace('""', '"'))
                else:
                    cells.append(plain if backslashed is None else backslashed.replace('\\"', '"'))
                if ending == "\n":
                    position = match.end()
                    break
        yield f"{file}, line {line}", cells
        line += block.count("\n", start, position)
