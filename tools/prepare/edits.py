"""What the user has changed in `metadata.jsonl`, found by comparing it with what was last written there."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ...utils.errors import UserError
from ...utils.text import read_text
from .footage import Video
from .json_lines import Row, read_rows, write_rows

USER = "user"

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
    """The changed ones. None stands for one that was deleted."""
    rows: list[Row] = field(default_factory=list)
    """The added lines, which take the place of any shot with this span."""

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
        self.paths: dict[str, str] = {}
        """Their files, each with its identity."""
        self._compare({str(video.path): video.identity for video in videos if video.identity})
        self._by_video: dict[str, list[Edit]] = defaultdict(list)
        for edit in self._edits.values():
            self._by_video[edit.video].append(edit)

    def __iter__(self) -> Iterator[Edit]:
        return iter(self._edits.values())

    def of(self, video: str, start: float, end: float) -> Edit | None:
        """The edit of this span, or of one that is mostly the same, as after a change of thresholds."""
        exact, edits = self._edits.get(key_of(video, start, end)), self._by_video.get(video, ())
        if exact and (exact.kind != "changed" or key_of(video, start, end) in self.listed):
            return exact
        removed = [edit for edit in edits if edit.kind == "removed"]
        if 2 * sum(max(0, edit.overlap(start, end)) for edit in removed) > end - start:
            return max(removed, key=lambda edit: edit.overlap(start, end))
        changed = (
            edit
            for edit in edits
            if edit.kind == "changed"
            and 2 * edit.overlap(start, end) > min(end - start, edit.end - edit.start)
        )
        return exact or max(changed, key=lambda edit: edit.overlap(start, end), default=None)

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
        for record in read_rows(self._written):
            row = record["row"]
            written[key_of(record["video"], row["start"], row["end"])].append(row)
            self.paths[row["path"]] = record["video"]
        self.listed = set(written)
        if not self._listing.exists():  # it is written afresh
            return
        present: dict[Key, list[Row]] = defaultdict(list)
        for row in _user_rows(self._listing):
            row["path"] = os.path.normpath(self._listing.absolute().parent / row["path"])
            video = self.paths.get(row["path"]) or identities.get(row["path"], row["path"])
            present[key_of(video, row["start"], row["end"])].append(row)
        authors = {repr(row["caption"]): row["captioned_by"] for rows in written.values() for row in rows}
        for key in [*present, *sorted(written.keys() - present.keys())]:
            old, new, edit = written.get(key, []), present.get(key, []), self._edits.get(key)
            if not new:
                self._edits[key] = Edit(*key, "removed", edit.fields if edit else {})
            elif len(new) > len(old) or (edit and edit.kind == "added"):
                self._edits[key] = Edit(*key, "added", rows=[_as_added(row, authors) for row in new])
            else:
                fields = edit.fields if edit else {}
                for row in new:
                    fewest = min((_changes(before, row) for before in old), key=len)
                    fields |= fewest
                self._edits.pop(key, None)
                self._edits |= {key: Edit(*key, "changed", fields)} if fields else {}


def _changes(old: Row, new: Row) -> Row:
    names = (name for name in old | new if name not in _NOT_EDITABLE)
    return {name: new.get(name) for name in names if new.get(name) != old.get(name)}


def _as_added(row: Row, authors: Mapping[str, str | None]) -> Row:
    """A caption keeps its author when only its line's times were changed."""
    caption = row.get("caption") or ""
    kept = {name: value for name, value in row.items() if name not in ("reason", "detail")}
    return kept | {"caption": caption, "captioned_by": authors.get(repr(caption), USER) if caption else None}


def _user_rows(listing: Path) -> Iterable[Row]:
    for number, line in enumerate(read_text(listing).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            fault = None if _is_span(row) else "it needs a 'path', and a 'start' and a later 'end' in seconds"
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
    start, end = row.get("start"), row.get("end")
    return isinstance(start, int | float) and isinstance(end, int | float) and 0 <= start < end < math.inf
