"""The prepared folder: its listings and review pages, and the summary of them."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...modules.datasets.listing.files import printable
from ...modules.datasets.listing.walk import PREPARED_LISTING
from .captions import Captions
from .edits import USER, Edits, key_of
from .footage import Video
from .json_lines import write_rows
from .library import Library
from .listings import SIDECAR, Entry, entries, unreadable
from .review import INDEX, write_review
from .selection import Judged, select
from .thresholds import Thresholds

log = logging.getLogger(__name__)

WORK = ".prepare"


class Output:
    """It lives on rank 0."""

    def __init__(self, out: Path, videos: Sequence[Video], library: Library, captions: Captions) -> None:
        self._out, self._videos, self._library, self._captions = out, videos, library, captions
        self._spans: list[Judged] = []
        self._edits = self._read_edits()  # now, so that a broken line is reported before any work
        present = {video.identity for video in videos}
        self._absent = sorted(path for path, video in self._edits.paths.items() if video not in present)
        self.kept: list[Entry] = []
        self.dropped: list[Entry] = []

    def select(self, thresholds: Thresholds) -> None:
        def standing(span: Judged) -> int:
            """A new copy must not push out a shot that has been captioned, edited or deleted."""
            place = span.video.identity, span.shot.start, span.shot.end
            if self._edits.of(*place):
                return 3
            return 2 if span.video.sidecar else int(key_of(*place) in self._edits.listed)

        self._spans = select(self._videos, self._library, thresholds, standing)

    def write(self) -> None:
        """The user may have edited the listing while the work went on."""
        self._captions.read()
        self._edits = self._read_edits()
        found = entries(self._videos, self._spans, self._edits, self._captions)
        self.kept = [entry for entry in found if "reason" not in entry.row]
        self.dropped = [
            unreadable(video, why) for video in self._videos if (why := self._library.fault(video))
        ]
        self.dropped += [entry for entry in found if "reason" in entry.row]
        self._edits.write_listing([(entry.identity, entry.row) for entry in self.kept])
        write_rows(self._out / "dropped.jsonl", (entry.row for entry in self.dropped))
        self._write_review()

    def warn(self) -> None:
        """Of whatever the user gave that has no place in the listing."""
        faults = [entry.row for entry in self.dropped if entry.row["reason"] == "unreadable"]
        videos = {entry.video for entry in self.kept if entry.video and entry.video.sidecar}
        videos -= {entry.video for entry in self.kept if entry.row["captioned_by"] in (SIDECAR, USER)}
        placed = {id(entry.edit) for entry in self.kept}
        listed = {entry.row["path"] for entry in self.kept + self.dropped}
        unused = {
            "Videos that left the listing, since RAW no longer has them. Give all folders in each call": [
                path for path in self._absent if path not in listed
            ],
            "Files that are unreadable, wholly or in part": [
                f"{row['path']}: {row['detail']}" for row in faults
            ],
            "Caption files not used, since each of their videos has several shots": sorted(
                str(video.path) for video in videos
            ),
            "Edits that are on no kept shot now, and return when their shots do": [
                repr(edit.fields) for edit in self._edits if edit.kind == "changed" and id(edit) not in placed
            ],
        }
        for what, examples in unused.items():
            if examples:
                log.warning("%s: %s, such as %s", what, f"{len(examples):,}", printable(examples[0]))
        if bare := sum(not entry.row["caption"] for entry in self.kept):
            log.warning(
                "Shots without a caption: %s. Name a --captioner, write them into %s, "
                "or train with data.caption_prefix",
                *(f"{bare:,}", PREPARED_LISTING),
            )

    def summary(self) -> Iterator[str]:
        groups: dict[str, list[Entry]] = defaultdict(list, kept=self.kept)
        for entry in self.dropped:
            groups[f"dropped: {entry.row['reason']}"].append(entry)
        for name, group in groups.items():
            seconds = sum((entry.row["end"] or 0) - (entry.row["start"] or 0) for entry in group)
            yield f"{name:<24}{len(group):>9,} {seconds / 60:>10,.1f} min"
        yield printable(f"Review: {self._out / INDEX}")
        if self.kept:
            yield printable(f"Train:  cineloom train --cfg t2v {shlex.quote(f'data.path={self._out}')}")

    def _read_edits(self) -> Edits:
        return Edits(self._out / PREPARED_LISTING, self._out / WORK, self._videos)

    def _write_review(self) -> None:
        sizes = {video.path: {"width": info.width, "height": info.height} for video, _, info in self._spans}
        videos = {str(video.path): video for video in self._videos if video.path in sizes}

        def stills(row: Mapping[str, Any]) -> list[bytes]:
            video = videos.get(row["path"])
            return self._library.stills(video, row["start"], row["end"]) if video else []

        kept, dropped = (
            [entry.row | sizes.get(Path(entry.row["path"]), {}) for entry in group]
            for group in (self.kept, self.dropped)
        )
        write_review(self._out, kept, dropped, stills)
