"""Layouts of plain lines: VGen's list, and a file of paths beside a file of captions."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ....utils.errors import UserError
from ....utils.text import text_blocks
from .arrays import TextColumn, mask, strings, text_lengths
from .columns import is_file_column
from .files import is_media, mentions_media
from .rows import Options, Reading, Rows

PATH_FILES = ("videos.txt", "video.txt", "images.txt")
CAPTION_FILES = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")

Numbers = NDArray[np.int64]


def vgen(path: Path, options: Options) -> Reading | None:
    """`path|||caption` on each line."""
    names = [line.partition("|||")[0].strip(' \t"') for line in first_lines(path) if "|||" in line]
    # A quoted caption in a table may hold "|||" too, but not right after a file's name.
    if any(map(is_media, names)) or (names and options.layout == "vgen"):
        return Reading("vgen", partial(_read_vgen, path))
    return None


def two_files(path: Path, options: Options) -> Reading | None:
    """`videos.txt` line by line with a file of captions. `path` is either of the two."""
    if path.name.lower() not in PATH_FILES + CAPTION_FILES:
        return None
    beside = sorted(
        file for file in path.parent.glob("*.[tT][xX][tT]") if file.name.lower() in PATH_FILES + CAPTION_FILES
    )
    paths = [file for file in beside if file.name.lower() in PATH_FILES]
    captions = [file for file in beside if file.name.lower() in CAPTION_FILES]
    paths, captions = ([path], captions) if path.name.lower() in PATH_FILES else (paths, [path])
    paths = [file for file in paths if options.layout == "two_files" or _holds_paths(file)]
    if not paths:
        return None
    if not captions:
        raise UserError(f"{path} lists files, but none of {', '.join(CAPTION_FILES)} lies beside it.")
    for files in (paths, captions):
        if len(files) > 1:
            names = " or ".join(file.name for file in files)
            raise UserError(f"{path} could pair with {names}. Give the one to use as 'path'.")
    return Reading("two_files", partial(_read_two_files, paths[0], captions[0]))


def _read_vgen(path: Path, rows: Rows) -> None:
    started = False
    for lines, numbers in _lines(path):
        keep = mask(pc.match_substring(lines, "|||"))
        if not started:
            title = _title_length(lines, keep)
            rows.count("Title lines skipped", title)
            lines, numbers, keep = lines[title:], numbers[title:], keep[title:]
            started = len(lines) > 0
        if not keep.all():
            if len(broken := numbers[~keep & ~mask(pc.starts_with(lines, "#"))]):
                raise UserError(f"{path}, line {broken[0]}: expected 'file|||caption', but found no '|||'.")
            rows.count("Comment lines skipped", int((~keep).sum()))
            lines, numbers = lines.filter(keep), numbers[keep]
        parts = pc.split_pattern(lines, "|||", max_splits=1)
        captions = _unquote(pc.list_element(parts, 1))
        rows.add(pc.list_element(parts, 0), captions, partial(_where, path, numbers))


def _unquote(captions: pa.Array) -> pa.Array:
    """Undo a CSV writer's quoting. Doubled quotes give it away; a plain quotation is left alone."""
    if not pc.any(pc.ends_with(captions, '"')).as_py():
        return captions
    quoted = pc.match_substring_regex(captions, '^"[^"]*(?:""[^"]*)+"$')
    return pc.if_else(
        quoted, pc.replace_substring(pc.utf8_slice_codeunits(captions, 1, -1), '""', '"'), captions
    )


def _title_length(lines: pa.Array, has_separator: NDArray[np.bool_]) -> int:
    """How many lines at the top are a title or a header. A line that names a media file is neither."""
    for index, line in enumerate(map(str, lines)):
        is_header = is_file_column(line.partition("|||")[0])
        if mentions_media(line) or (has_separator[index] and not is_header):
            return index
    return len(lines)


def _read_two_files(paths: Path, captions: Path, rows: Rows) -> None:
    column, name_lines = TextColumn(), [np.zeros(0, np.int64)]
    for lines, numbers in _lines(paths):
        column.extend(lines)
        name_lines.append(numbers)
    names, named = column.finish(), np.concatenate(name_lines)
    partners = _partner_lines(paths, named, captions)
    for first, block in text_blocks(captions):
        lines = _split(block)
        start, stop = np.searchsorted(partners, [first, first + len(lines)])
        numbers = partners[start:stop]
        where = partial(_where_in_pair, paths, named[start:stop], captions, numbers)
        rows.add(names[start:stop].cast(pa.string()), lines.take(numbers - first), where)


def _partner_lines(paths: Path, named: Numbers, captions: Path) -> Numbers:
    """The line of `captions` for each path. A blank line is an empty caption only if nothing else fits."""
    filled, total = [np.zeros(0, np.int64)], 0
    for first, block in text_blocks(captions):
        lines = _split(block)
        filled.append(np.flatnonzero(text_lengths(lines)) + first)
        total += len(lines)
    captioned = np.concatenate(filled)
    if len(captioned) == len(named):
        return captioned
    if len(named) and named[-1] <= total and np.isin(captioned, named).all():
        return named
    raise UserError(
        f"{paths} has {len(named):,} paths, but {captions.name} has {len(captioned):,} captions. "
        "They must pair line by line."
    )


def _holds_paths(path: Path) -> bool:
    lines = first_lines(path)
    return any(is_media(line.strip('"')) for line in lines) and not any("|||" in line for line in lines)


def first_lines(path: Path) -> list[str]:
    _, block = next(text_blocks(path), (1, ""))
    return list(islice(filter(None, map(str.strip, block.split("\n"))), 50))


def _split(block: str) -> pa.Array:
    return pc.utf8_trim_whitespace(pc.split_pattern(strings([block]), "\n").flatten()[:-1])


def _lines(path: Path) -> Iterator[tuple[pa.Array, Numbers]]:
    """Batches of the stripped lines that are not blank, with their numbers."""
    for first, block in text_blocks(path):
        lines = _split(block)
        filled = np.flatnonzero(text_lengths(lines))
        yield lines if len(filled) == len(lines) else lines.take(filled), filled + first


def _where(path: Path, numbers: Numbers, index: int) -> str:
    return f"{path}, line {numbers[index]}"


def _where_in_pair(paths: Path, named: Numbers, captions: Path, numbers: Numbers, index: int) -> str:
    return f"{_where(captions, numbers, index)} (for {paths.name}, line {named[index]})"
