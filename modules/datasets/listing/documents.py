"""Telling the JSON layouts apart."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .coco import is_coco, read_coco
from .columns import Columns, is_caption_column, is_file_column
from .files import LooseFiles, is_media
from .id_maps import read_id_map, read_msrvtt
from .json_stream import JsonStream, section
from .records import add_records, read_lines, record_columns
from .rows import BATCH_ROWS, NotAListing, Options, Reading, Rows

_KEYS_TO_JUDGE_BY = 256


def json_file(path: Path, options: Options) -> Reading:
    """Judge by content, since JSON Lines are often named `.json`."""
    stream = JsonStream(path)
    if stream.peek() == "[":
        return _record_list(path, options, None)
    if stream.peek() != "{":
        raise NotAListing(f"{path}, line {stream.line}: expected JSON that starts with '[' or '{{'.")
    line = stream.line
    start, whole = _start_of_object(stream)
    on_one_line = stream.line == line
    if options.layout != "id_map":
        more_follow = whole and stream.peek() in ("{", ",")
        if more_follow or _is_record(start):
            columns, caption_lists = record_columns(path, _values(path), options)
            if on_one_line:
                return Reading(columns.layout, partial(read_lines, path, columns, caption_lists))
            return Reading(columns.layout, lambda rows: add_records(path, columns, _values(path), rows))
        if is_coco(path, start, options.caption_column or "caption"):
            return Reading("coco", partial(read_coco, path))
        for key, value in start.items():
            if isinstance(value, list) and value and isinstance(item := value[0], dict):
                has_caption = any(map(is_caption_column, item)) or options.caption_column in item
                if key == "sentences" or (key == "videos" and "video_id" in item and not has_caption):
                    return Reading("msrvtt", partial(read_msrvtt, path))
                if has_caption and any(map(is_file_column, item)) and "images" not in start:
                    return _record_list(path, options, key)
    if options.layout == "id_map" or _is_id_map(path, start, options):
        return Reading("id_map", partial(read_id_map, path))
    raise NotAListing(
        f'{path}, line {line}: expected records with a file and a caption, {{id: {{"caption": ...}}}}, '
        "{file name: [captions]}, MSR-VTT's 'videos' and 'sentences', or COCO's 'images' and 'annotations'. "
        "If its keys are ids, set 'layout: id_map'."
    )


def _start_of_object(stream: JsonStream) -> tuple[dict[str, Any], bool]:
    """The first members of an object, with each list cut to its first item, and whether that is all."""
    start: dict[str, Any] = {}
    for key in stream.members():
        if len(start) == _KEYS_TO_JUDGE_BY:
            return start, False
        if stream.peek() != "[":
            start[key] = stream.value()
            continue
        start[key] = []
        for count, _ in enumerate(stream.items()):
            item = stream.value()
            start[key] = start[key] or [item]
            if count == BATCH_ROWS and isinstance(item, dict):  # So long a list is the listing itself.
                return start, False
    return start, True


def _is_record(start: dict[str, Any]) -> bool:
    files = [value for key, value in start.items() if is_file_column(key) and isinstance(value, str)]
    return any(map(is_media, files)) or bool(files and any(map(is_caption_column, start)))


def _is_id_map(path: Path, start: dict[str, Any], options: Options) -> bool:
    files = LooseFiles(str(options.root or path.parent), search=options.root is None, guessed_suffix=True)
    for key, value in start.items():
        if isinstance(value, dict):
            if any(map(is_caption_column, value)) or options.caption_column in value:
                return True
        # Any settings file maps keys to text, so these keys must name media.
        elif is_media(key.strip()) or Path(files.find(f"{key.strip()[:60]}.mp4", 0).path).is_file():
            return True
    return False


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Values that follow each other, with their line numbers."""
    stream = JsonStream(path)
    while stream.peek():
        yield stream.line, stream.value()


def _record_list(path: Path, options: Options, key: str | None) -> Reading:
    columns, _ = record_columns(path, section(path, key), options)
    return Reading(columns.layout, partial(_read_record_list, path, columns, key))


def _read_record_list(path: Path, columns: Columns, key: str | None, rows: Rows) -> None:
    skipped: list[str] = []
    add_records(path, columns, section(path, key, skipped), rows)
    if skipped:
        rows.note(f"Read the list '{key}' of {path.name}, and not: {', '.join(skipped)}.")
