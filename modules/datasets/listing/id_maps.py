"""JSON layouts that give captions by id: the id map, MSR-VTT and COCO."""

from collections.abc import Iterator, Mapping
from typing import Any

from ....utils.errors import UserError
from ....utils.storage.paths import Location
from .columns import Columns, caption_column, fold, note_columns
from .json_stream import JsonStream, as_captions, as_text, section
from .records import part_of
from .rows import SPLIT_NAMES, Entry, Rows
from .span_columns import span_roles


def read_id_map(path: Location, rows: Rows) -> None:
    columns = Columns("id_map", dict.fromkeys(("file", "caption", "part"), ""), file_is_id=True)
    columns.add_rows(rows, _id_map_rows(path, rows))


def _id_map_rows(path: Location, rows: Rows) -> Iterator[tuple[Any, ...]]:
    stream, options = JsonStream(path), rows.options
    known: dict[tuple[str, ...], tuple[str | None, dict[str, str]]] = {}
    for key in stream.members():
        place, value, part = _at_entry(stream.place, key), stream.value(), None
        if isinstance(value, dict):
            if (keys := tuple(value)) not in known:
                absent = options.caption_column and fold(options.caption_column) not in map(fold, keys)
                caption = None if absent else caption_column(keys, options, place)
                known[keys] = caption, span_roles([name for name in keys if name != caption])
                note_columns(rows, keys, [caption or "", *known[keys][1].values()])
            caption, spans = known[keys]
            part, value = part_of(value, spans, place), value.get(caption)
        yield place, key, as_captions(value, place), part
    stream.finish()


def msrvtt_entries(path: Location, rows: Rows) -> Iterator[Entry]:
    """`videos` and `sentences`, which join on the video's id."""
    wanted: dict[str, str | None] = {}
    for place, video, split in _fields(path, "videos", "video_id", "split"):
        if split and split.lower() not in SPLIT_NAMES:
            raise UserError(f"{place}: the split '{split}' is not train, validate or test.")
        wanted[video] = video if not split or rows.declare(SPLIT_NAMES[split.lower()]) else None
        if wanted[video]:
            yield _at_entry(place, video), video, ""
    yield from _captions(path, "sentences", "video_id", wanted, "video is not in 'videos'", rows)


def coco_entries(path: Location, rows: Rows) -> Iterator[Entry]:
    """`images` and `annotations`, which join on the image's id."""
    # As published, `annotations/captions_val2017.json` goes with the folder `val2017`.
    folder = path.stem.removeprefix("captions_")
    rows.look_in(path, ".", folder, f"images/{folder}", f"../{folder}", f"../images/{folder}", "../images")
    files: dict[str, str] = {}
    for place, key, name in _fields(path, "images", "id", "file_name"):
        if not name or files.setdefault(key, name) != name:
            problem = f"is both {files[key]} and {name}" if name else "has no 'file_name'"
            raise UserError(f"{place}: the image with the id {key} {problem}.")
        yield _at_entry(place, name), name, ""
    yield from _captions(path, "annotations", "image_id", files, "image is not in 'images'", rows)


def _captions(
    path: Location, name: str, key: str, files: Mapping[str, str | None], unknown: str, rows: Rows
) -> Iterator[Entry]:
    """The items of a list of captions. `files` has the name for each id, or None if it is not wanted."""
    for place, owner, caption in _fields(path, name, key, rows.options.caption_column or "caption"):
        if owner not in files:
            rows.count(f"{name.title()} skipped whose {unknown}")
        elif (file := files[owner]) is not None:
            yield _at_entry(place, file), file, caption


def _fields(path: Location, name: str, key: str, other: str) -> Iterator[tuple[str, str, str]]:
    """The place and two fields of each item in a list. Only `other` may be absent."""
    place = ""
    for place, item in section(path, name):
        if not isinstance(item, dict) or key not in item:
            raise UserError(f"{place}: this item of '{name}' has no '{key}'.")
        yield place, as_text(item[key], key, place).strip(), as_text(item.get(other), other, place).strip()
    if not place:
        raise UserError(f"{path} has no samples: its '{name}' list is absent or empty.")


def _at_entry(place: str, name: str) -> str:
    """A line's number says little in a file of one line."""
    return f"{place}, entry '{name[:80]}'"
