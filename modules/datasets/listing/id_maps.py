"""JSON layouts that give captions by id: the id map and MSR-VTT."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa

from ....utils.errors import UserError
from .arrays import strings
from .columns import caption_column, fold
from .json_stream import JsonStream, as_captions, as_text, section
from .rows import BATCH_ROWS, SPLIT_NAMES, Options, Rows

Entry = tuple[int, str, list[str]]
"""A line number, an id or a file name, and captions."""


def read_id_map(path: Path, rows: Rows) -> None:
    add_entries(path, _id_map_entries(path, rows.options), rows)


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


def read_msrvtt(path: Path, rows: Rows) -> None:
    wanted: dict[str, bool] = {}
    videos: list[Entry] = []
    for line, (video, split) in fields(path, "videos", "video_id", "split"):
        if split and split.lower() not in SPLIT_NAMES:
            raise UserError(f"{path}, line {line}: the split '{split}' is not train, validate or test.")
        wanted[video] = not split or rows.declare(SPLIT_NAMES[split.lower()])
        if wanted[video]:
            videos.append((line, video, []))
    add_entries(path, iter(videos), rows)

    def sentences() -> Iterator[Entry]:
        caption_key = rows.options.caption_column or "caption"
        for line, (video, caption) in fields(path, "sentences", "video_id", caption_key):
            if wanted.get(video):
                yield line, video, [caption]
            elif video not in wanted:
                rows.count("Sentences skipped whose video is not in 'videos'")

    add_entries(path, sentences(), rows)


def fields(path: Path, name: str, key: str, other: str) -> Iterator[tuple[int, tuple[str, str]]]:
    """Two fields of each item in a list. Only `other` may be absent."""
    line = 0
    for line, item in section(path, name):
        try:
            if not isinstance(item, dict) or key not in item:
                raise UserError(f"this item of '{name}' has no '{key}'")
            yield line, (as_text(item[key], key).strip(), as_text(item.get(other), other).strip())
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}.") from None
    if not line:
        raise UserError(f"{path} has no samples: its '{name}' list is absent or empty.")


def add_entries(path: Path, entries: Iterator[Entry], rows: Rows, by_id: bool = True) -> None:
    """`by_id` says that a name without a media suffix stands for an `.mp4`."""
    while batch := list(islice(entries, BATCH_ROWS)):
        ids, captions = [entry[1] for entry in batch], [entry[2] for entry in batch]
        names = rows.with_suffix(strings(ids)) if by_id else strings(ids)
        rows.add(names, pa.array(captions, pa.list_(pa.string())), partial(_where, path, batch))


def _where(path: Path, batch: list[Entry], index: int) -> str:
    return f"{path}, line {batch[index][0]}, entry '{batch[index][1][:80]}'"
