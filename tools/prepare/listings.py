"""Turns the judged shots, their captions and the user's edits into the rows that are kept and dropped."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...utils.media.types import Box, Excerpt, MediaFile
from .captions import Captions
from .edits import Edit, Edits, Key, key_of
from .footage import Video
from .json_lines import Row
from .selection import Judged

USER, SIDECAR = "user", "sidecar"


class Entry(NamedTuple):
    """A line of either listing."""

    row: Row
    identity: str
    video: Video | None = None
    """None for a row that the user added for a file from elsewhere."""
    edit: Edit | None = None

    @property
    def key(self) -> Key:
        return key_of(self.identity, self.row["start"], self.row["end"])

    @property
    def file(self) -> MediaFile:
        match self.row.get("crop"):
            case [int(x), int(y), int(width), int(height)]:
                box: Box | None = Box(x, y, width, height)
            case _:
                box = None
        return MediaFile(self.row["path"], excerpt=Excerpt(self.row["start"], self.row["end"], box))


def entries(
    videos: Sequence[Video], spans: Sequence[Judged], edits: Edits, captions: Captions
) -> list[Entry]:
    """By video and time. A dropped one has a `reason`."""
    found = [*_of_shots(spans, edits), *_added(videos, edits)]
    for entry in found:
        if entry.row["captioned_by"] is None and (made := captions.get(entry.key)):
            entry.row.update(caption=made[0], captioned_by=made[1].model)
    places = {video.path: number for number, video in enumerate(videos)}
    return sorted(found, key=lambda e: (places[e.video.path] if e.video else len(places), e.row["start"]))


def unreadable(video: Video, fault: str) -> Entry:
    row = {"path": str(video.path), "start": None, "end": None, "reason": "unreadable", "detail": fault}
    return Entry(row, video.identity)


def _of_shots(spans: Sequence[Judged], edits: Edits) -> Iterator[Entry]:
    # A caption file describes its whole video, so it fits a shot only if there is no other.
    shots = Counter(
        video.path for video, shot, _ in spans if shot.is_first_part and shot.reason != "too short"
    )
    for video, shot, _ in spans:
        row: Row = {"path": str(video.path), "start": shot.start, "end": shot.end, "crop": list(shot.crop)}
        row |= {"caption": "", "captioned_by": None}
        row |= {"motion": shot.motion, "sharpness": shot.sharpness, "exposure": shot.exposure}
        if video.sidecar and shots[video.path] == 1:
            row |= {"caption": video.sidecar, "captioned_by": SIDECAR}
        if edit := edits.of(video.identity, shot.start, shot.end):
            if edit.kind == "added":
                continue
            is_exact = edit is edits.exact(video.identity, shot.start, shot.end)
            row |= {name: value for name, value in edit.fields.items() if is_exact or name == "caption"}
            row |= {"captioned_by": USER} if "caption" in edit.fields else {}
        if shot.reason is not None:
            row |= {"reason": shot.reason, "detail": shot.detail}
        elif edit and edit.kind == "removed":
            row |= {"reason": "removed", "detail": "its line was deleted from metadata.jsonl"}
        yield Entry(row, video.identity, video, edit)


def _added(videos: Sequence[Video], edits: Edits) -> Iterator[Entry]:
    by_path = {str(video.path): video for video in videos}
    by_identity = {video.identity: video for video in reversed(videos)}
    for edit in edits:
        if edit.kind == "added":
            video = by_path.get(edit.fields["path"]) or by_identity.get(edit.video)  # it may have been moved
            row = edit.fields | ({"path": str(video.path)} if video else {})
            row |= {"captioned_by": USER} if row.get("caption") else {"caption": "", "captioned_by": None}
            yield Entry(row, edit.video, video, edit)
