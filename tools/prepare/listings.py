"""Turns the judged shots, their captions and the user's edits into the rows that are kept and dropped."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...utils.media.types import Box, Excerpt, MediaFile
from .captions import Captions
from .edits import USER, Edit, Edits, Key, key_of
from .footage import Video
from .json_lines import Row
from .selection import Judged

SIDECAR = "sidecar"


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
    def takes_a_caption(self) -> bool:
        """Whether a model may give it one, or another."""
        if self.edit and self.edit.rows:
            return not self.row["caption"]
        return self.row["captioned_by"] not in (USER, SIDECAR)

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
            row = {
                name: v for name, v in (row | edit.fields).items() if edit.fields.get(name, True) is not None
            }
            if "caption" in edit.fields:
                row |= {"caption": edit.fields["caption"] or "", "captioned_by": USER}
        if shot.reason is not None:
            row |= {"reason": shot.reason, "detail": shot.detail}
        elif edit and edit.kind == "removed":
            row |= {"reason": "removed", "detail": "its line was deleted from metadata.jsonl"}
        yield Entry(row, video.identity, video, edit)


def _added(videos: Sequence[Video], edits: Edits) -> Iterator[Entry]:
    by_path = {str(video.path): video for video in videos}
    by_identity = {video.identity: video for video in reversed(videos)}
    for edit in edits:
        for row in edit.rows:
            video = by_path.get(row["path"]) or by_identity.get(edit.video)  # it may have been moved
            yield Entry(row | ({"path": str(video.path)} if video else {}), edit.video, video, edit)
