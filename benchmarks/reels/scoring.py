"""Compares what `prepare` wrote with what the reels are known to hold."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .stitching import Reel, Segment

JUNK = ("black", "still", "repeat", "short")
_STRAY_FRAMES = 2  # So much of a fade's faint end may stay in a kept span.


@dataclass
class Score:
    counts: Counter[str] = field(default_factory=Counter)
    mistakes: list[str] = field(default_factory=list)

    def note(self, what: str, is_right: bool, reel: Reel, place: object) -> None:
        self.counts[what] += 1
        self.counts[f"{what} right"] += is_right
        if not is_right:
            self.mistakes.append(f"{what}: {reel.path}: {place}")

    def share(self, *kinds: str) -> float:
        return sum(self.counts[f"{kind} right"] for kind in kinds) / sum(self.counts[kind] for kind in kinds)

    @property
    def f1(self) -> float:
        recall, precision = self.share("cuts"), self.share("edges")
        return 2 * recall * precision / (recall + precision)


def score(reels: list[Reel], prepared: Path, into: Score) -> None:
    """A cut is found by an edge of a span within one frame. Edges at fades are judged with the fades."""
    rows = [
        json.loads(line)
        for name in ("metadata.jsonl", "dropped.jsonl")
        for line in (prepared / name).read_text().splitlines()
    ]
    for reel in reels:
        own = [row for row in rows if Path(row["path"]).name == reel.path.name]
        spans = [(round(row["start"] * reel.fps), round(row["end"] * reel.fps), row) for row in own]
        _score_cuts(reel, spans, into)
        _score_shots(reel, spans, into)


def _score_cuts(reel: Reel, spans: list[tuple[int, int, dict]], into: Score) -> None:
    fades = [segment for segment in reel.segments if segment.kind == "fade"]
    in_fades = {frame for fade in fades for frame in (fade.first, fade.end)}
    cuts = np.array([segment.first for segment in reel.segments[1:] if segment.first not in in_fades])
    edges = np.array(sorted({first for first, _, _ in spans} - {0}))
    kept = [(first, end) for first, end, row in spans if "reason" not in row]
    for cut in cuts:
        into.note("cuts", abs(edges - cut).min() <= 1, reel, cut)
        into.note("cuts not crossed", not any(first < cut < end for first, end in kept), reel, cut)
    for edge in edges:
        if not any(fade.first - reel.fps / 4 <= edge <= fade.end + reel.fps / 4 for fade in fades):
            into.note("edges", abs(cuts - edge).min() <= 1, reel, edge)
    for fade in fades:
        middle = (fade.first + fade.end) / 2
        into.note("fades not crossed", not any(first < middle < end for first, end in kept), reel, fade)
        strays = max(_shared(fade, *span) for span in kept)
        into.note("fades trimmed", strays <= _STRAY_FRAMES, reel, (fade.first, fade.end, strays))


def _score_shots(reel: Reel, spans: list[tuple[int, int, dict]], into: Score) -> None:
    for segment in reel.segments:
        first, end, row = max(spans, key=lambda span: _shared(segment, *span[:2]))
        place = (
            segment.first,
            segment.end,
            segment.take and segment.take.source.name,
            first,
            end,
            row.get("detail"),
        )
        if segment.kind in JUNK:
            kept = sum(_shared(segment, first, end) for first, end, row in spans if "reason" not in row)
            into.note(segment.kind, kept <= _STRAY_FRAMES, reel, place)
        elif segment.kind == "good":
            is_kept = "reason" not in row and _shared(segment, first, end) > (segment.end - segment.first) / 2
            into.note("good", is_kept, reel, place)
            if is_kept and segment.box is not None:
                x, y, width, height = np.subtract(row["crop"], segment.box)
                is_right = max(abs(x), abs(y), abs(x + width), abs(y + height)) <= 2
                into.note("crops", is_right, reel, (place, segment.box, row["crop"]))


def _shared(segment: Segment, first: int, end: int) -> int:
    return max(0, min(end, segment.end) - max(first, segment.first))
