"""What the user has changed in `metadata.jsonl`, found by comparing it with what was last written there."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ...utils.errors import UserError
from ...utils.text import read_text
from .footage import Video
from .json_lines import Row, read_rows, write_rows

log = logging.getLogger(__name__)

Key = tuple[str, float, float]  # a video's identity, a start and an end

_NOT_EDITABLE = (
    "path",
    "start",
    "end",
    "captioned_by",
    "motion",
    "sharpness",
    "exposure",
    "reason",
    "detail",
)


def key_of(video: str, start: float, end: float) -> Key:
    return video, round(start, 3), round(end, 3)


@dataclass
class Edit:
    video: str
    start: float
    end: float
    kind: Literal["changed", "removed", "added"]
    fields: Row = field(default_factory=dict)
    """The changed ones, or all of an added row."""

    def overlap(self, start: float, end: float) -> float:
        return min(self.end, end) - max(self.start, start)


class Edits:
    """All edits so far. One whose span is no shot now is kept too, since a later call may bring it back."""

    def __init__(self, listing: Path, folder: Path, videos: Sequence[Video]) -> None:
        self._listing, self._file, self._written = listing, folder / "edits.jsonl", folder / "written.jsonl"
        self._pending, self._next = folder / "pending.jsonl", folder / "next.jsonl"
        self._finish_writing()
        stored = (Edit(**row) for row in read_rows(self._file))
        self._edits = {key_of(edit.video, edit.start, edit.end): edit for edit in stored}
        self.listed: set[Key] = set()
        """The spans that were last written."""
        self._compare({str(video.path): video.identity for video in videos if video.identity})
        self._by_video: dict[str, list[Edit]] = defaultdict(list)
        for edit in self._edits.values():
            self._by_video[edit.video].append(edit)

    def __iter__(self) -> Iterator[Edit]:
        return iter(self._edits.values())

    def exact(self, video: str, start: float, end: float) -> Edit | None:
        return self._edits.get(key_of(video, start, end))

    def of(self, video: str, start: float, end: float) -> Edit | None:
        """The edit of this span, or of one that is mostly the same, as after a change of thresholds."""
        if edit := self.exact(video, start, end):
            return edit
        near = [
            edit
            for edit in self._by_video.get(video, ())
            if (edit.kind == "removed" and 2 * edit.overlap(start, end) > end - start)
            or (
                edit.kind == "changed"
                and 2 * edit.overlap(start, end) > min(end - start, edit.end - edit.start)
            )
        ]
        return max(near, key=lambda edit: edit.overlap(start, end), default=None)

    def write_listing(self, rows: Sequence[tuple[str, Row]]) -> None:
        """Replace the listing with these rows, each after its video's identity.

        The listing and the record of it must change as one, or a kill would make new rows pass for edits.
        """
        write_rows(self._file, map(asdict, self))
        write_rows(self._pending, (row for _, row in rows))
        write_rows(self._next, ({"video": video, "row": row} for video, row in rows))
        self._pending.replace(self._listing)
        self._finish_writing()

    def _finish_writing(self) -> None:
        if self._pending.exists():  # the listing is still the old one
            self._next.unlink(missing_ok=True)
            self._pending.unlink()
        elif self._next.exists():
            self._next.replace(self._written)

    def _compare(self, identities: Mapping[str, str]) -> None:
        written: dict[Key, list[Row]] = defaultdict(list)  # copies of a file share their keys
        earlier = {}
        for record in read_rows(self._written):
            row = record["row"]
            written[key_of(record["video"], row["start"], row["end"])].append(row)
            earlier[row["path"]] = record["video"]
        self.listed, present = set(written), set()
        for row in _user_rows(self._listing):
            video = earlier.get(row["path"]) or identities.get(row["path"], row["path"])
            present.add(key := key_of(video, row["start"], row["end"]))
            edit = self._edits.get(key)
            if key not in written:
                fields = {name: value for name, value in row.items() if name not in ("reason", "detail")}
                self._edits[key] = Edit(
                    video, row["start"], row["end"], "added", fields | {"captioned_by": None}
                )
            elif changes := min((_changes(old, row) for old in written[key]), key=len):
                edit = self._edits[key] = edit or Edit(video, row["start"], row["end"], "changed")
                edit.fields |= changes
            elif edit is not None and edit.kind == "removed":  # a kill came before the listing was replaced
                del self._edits[key]
        for key in written.keys() - present if present else ():  # Without a listing, it is written afresh.
            fields = self._edits[key].fields if key in self._edits else {}
            self._edits[key] = Edit(*key, "removed", fields)


def _changes(old: Row, new: Row) -> Row:
    return {
        name: value for name, value in new.items() if name not in _NOT_EDITABLE and value != old.get(name)
    }


def _user_rows(listing: Path) -> Iterable[Row]:
    for number, line in enumerate(read_text(listing).split("\n") if listing.exists() else (), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            fault = None if _is_span(row) else "it needs a 'path', and a 'start' and an 'end' in seconds"
        except json.JSONDecodeError as error:
            fault = f"it is not JSON ({error.msg}, at character {error.colno})"
        if fault is not None:
            raise UserError(
                f"{listing}, line {number}: {fault}. Mend the line or give another --out, "
                "so that what you wrote there is not lost"
            )
        yield row


def _is_span(row: Any) -> bool:
    if not (isinstance(row, dict) and isinstance(row.get("path"), str)):
        return False
    return all(
        isinstance(time, int | float) and math.isfinite(time) for time in map(row.get, ("start", "end"))
    )
