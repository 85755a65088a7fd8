"""Telling JSON layouts apart, and reading the id map and MSR-VTT."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from ....utils.errors import UserError
from .arrays import strings
from .columns import Columns, caption_column, choose_columns, fold, is_file_column
from .files import LooseFiles, is_media
from .json_stream import JsonStream, as_captions, as_text
from .records import Record, add_records, read_lines
from .rows import BATCH_ROWS, SPLIT_NAMES, NotAListing, Options, Reading, Rows

_KEYS_TO_JUDGE_BY = 16

Entry = tuple[int, str, list[str]]
"""A line number, an id or a file name, and captions."""


def json_file(path: Path, options: Options) -> Reading:
    """Judge by content, since JSON Lines are often named `.json`."""
    stream = JsonStream(path)
    if stream.peek() == "[":
        return _record_list(path, options, None, _first_item(stream))
    if stream.peek() != "{":
        raise NotAListing(f"{path}, line {stream.line}: expected JSON that starts with '[' or '{{'.")
    line = stream.line
    start = _start_of_object(stream)
    if options.layout != "id_map":
        if any(is_file_column(key) and isinstance(value, str) for key, value in start.items()):
            return _record_lines(path, options)
        for key, value in start.items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                if key == "sentences" or (key == "videos" and _is_msrvtt_video(value[0])):
                    return Reading("msrvtt", partial(_read_msrvtt, path))
                if any(map(is_file_column, value[0])) and caption_column(list(value[0]), options, str(path)):
                    return _record_list(path, options, key, value[0])
        if len(start) < _KEYS_TO_JUDGE_BY and stream.peek() == "{":
            return _record_lines(path, options)
    if options.layout == "id_map" or _is_id_map(path, start, options):
        return Reading("id_map", partial(_read_id_map, path))
    raise NotAListing(
        f'{path}, line {line}: expected records with a file and a caption, {{id: {{"caption": ...}}}}, '
        "{file name: [captions]} or MSR-VTT's 'videos' and 'sentences'. For ids whose files lie elsewhere, "
        "set 'root'."
    )


def _first_item(stream: JsonStream) -> Any:
    return next((stream.value() for _ in stream.items()), None)


def _start_of_object(stream: JsonStream) -> Record:
    """The first few members of an object, with each list cut to its first item."""
    start: Record = {}
    for key in islice(stream.members(), _KEYS_TO_JUDGE_BY):
        if stream.peek() != "[":
            start[key] = stream.value()
            continue
        start[key] = []
        for count, _ in enumerate(stream.items()):
            item = stream.value()
            start[key] = start[key] or [item]
            if count == BATCH_ROWS:  # So long a list is the listing itself.
                return start
    return start


def _is_msrvtt_video(item: Record) -> bool:
    return "video_id" in item and not {"caption", "captions"} & item.keys()


def _is_id_map(path: Path, start: Record, options: Options) -> bool:
    if any(is_file_column(key) for key in start):  # A table stored column by column.
        return False
    files = LooseFiles(str(options.root or path.parent), search=options.root is None, guessed_suffix=True)
    for key, value in start.items():
        if isinstance(value, dict):
            if caption_column(list(value), options, f"{path}, entry '{key}'"):
                return True
        # Any settings file maps keys to text, so these keys must name media.
        elif is_media(key.strip()) or Path(files.find(f"{key.strip()[:200]}.mp4", 0).path).is_file():
            return True
    return False


def _record_lines(path: Path, options: Options) -> Reading:
    stream = JsonStream(path)
    stream.peek()
    line, first = stream.line, stream.value()
    columns = choose_columns(list(first), options, f"{path}, line {line}", json=True)
    if stream.line == line:
        return Reading(columns.layout, partial(read_lines, path, columns, first))
    return Reading(columns.layout, lambda rows: add_records(path, columns, _values(path), rows))


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Records that follow each other, indented over several lines."""
    stream = JsonStream(path)
    while stream.peek():
        yield stream.line, stream.value()


def _record_list(path: Path, options: Options, key: str | None, first: Any) -> Reading:
    if not isinstance(first, dict):
        raise NotAListing(f"{path} has no samples: expected a list of records with a file and a caption.")
    columns = choose_columns(list(first), options, str(path), json=True)
    return Reading(columns.layout, partial(_read_record_list, path, columns, key))


def _read_record_list(path: Path, columns: Columns, key: str | None, rows: Rows) -> None:
    add_records(path, columns, _section(path, key, rows), rows)


def _section(path: Path, key: str | None, rows: Rows | None = None) -> Iterator[tuple[int, Any]]:
    """The items of the list under `key`, or of the document itself, with their line numbers."""
    stream = JsonStream(path)
    for name in [None] if key is None else stream.members():
        if name == key:
            for _ in stream.items():
                yield stream.line, stream.value()
        else:
            if rows is not None and stream.peek() == "[":
                rows.note(f"Read the list '{key}' of {path.name}, and not the list '{name}'.")
            stream.skip()
    stream.finish()


def _read_id_map(path: Path, rows: Rows) -> None:
    _add_entries(path, _id_map_entries(path, rows.options), rows)


def _id_map_entries(path: Path, options: Options) -> Iterator[Entry]:
    stream = JsonStream(path)
    known: dict[tuple[str, ...], str | None] = {}
    for key in stream.members():
        line, value = stream.line, stream.value()
        if isinstance(value, dict):
            if (keys := tuple(value)) not in known:
                absent = options.caption_column and fold(options.caption_column) not in map(fold, keys)
                known[keys] = None if absent else caption_column(keys, options, f"{path}, line {line}")
            value = value.get(known[keys])
        try:
            yield line, key, as_captions(value)
        except UserError as error:
            raise UserError(f"{path}, line {line}, entry '{key}': {error}.") from None
    stream.finish()


def _read_msrvtt(path: Path, rows: Rows) -> None:
    wanted: dict[str, bool] = {}
    videos: list[Entry] = []
    for line, (video, split) in _fields(path, "videos", "video_id", "split"):
        if split and split.lower() not in SPLIT_NAMES:
            raise UserError(f"{path}, line {line}: the split '{split}' is not train, validate or test.")
        wanted[video] = not split or rows.declare(SPLIT_NAMES[split.lower()])
        if wanted[video]:
            videos.append((line, video, []))
    _add_entries(path, iter(videos), rows)

    def sentences() -> Iterator[Entry]:
        caption_key = rows.options.caption_column or "caption"
        for line, (video, caption) in _fields(path, "sentences", "video_id", caption_key):
            if wanted.get(video):
                yield line, video, [caption]
            elif video not in wanted:
                rows.count("Sentences skipped whose video is not in 'videos'")

    rows.joined = True
    _add_entries(path, sentences(), rows)


def _fields(path: Path, section: str, key: str, other: str) -> Iterator[tuple[int, tuple[str, str]]]:
    """Two fields of each item in a list. Only `other` may be absent."""
    line = 0
    for line, item in _section(path, section):
        try:
            if not isinstance(item, dict) or key not in item:
                raise UserError(f"this item of '{section}' has no '{key}'")
            yield line, (as_text(item[key], key).strip(), as_text(item.get(other), other).strip())
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}.") from None
    if not line:
        raise UserError(f"{path} has no samples: its '{section}' list is absent or empty.")


def _add_entries(path: Path, entries: Iterator[Entry], rows: Rows) -> None:
    while batch := list(islice(entries, BATCH_ROWS)):
        _, ids, captions = zip(*batch, strict=True)
        names = rows.with_suffix(strings(ids))
        rows.add(names, pa.array(captions, pa.list_(pa.string())), partial(_where, path, batch))


def _where(path: Path, batch: list[Entry], index: int) -> str:
    return f"{path}, line {batch[index][0]}, entry '{batch[index][1][:80]}'"
