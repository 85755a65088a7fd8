"""What `cineloom check` says about a whole data set. Its memory does not grow with the rows."""

import bisect
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal

import numpy as np

from ...modules.datasets.video.clips import Clips
from ...modules.datasets.video.masks import WHITE
from ...modules.datasets.video.pairs import REJECTED
from ...modules.datasets.video.sources import stray_masks
from ...modules.datasets.video.verdicts import Verdict
from ...utils.errors import Unusable
from ...utils.interfaces.data import Bucket
from ...utils.pictures import contact_sheet

NAMED_PER_REASON = 3
COMMON_VALUES = 5
SHEET_ROWS = 12
DIMMED = 0.25  # the brightness on the sheet of what a mask leaves out


class Summary:
    def __init__(self, clips: Clips, batch_sizes: Mapping[str, int] | Literal["auto"]) -> None:
        self._clips, self._batch_sizes = clips, batch_sizes
        self._reasons: Counter[str] = Counter()
        self._named: dict[str, list[str]] = {}
        self._taken = dict.fromkeys(clips.buckets, 0)
        self._shown = {bucket: list[int]() for bucket in clips.buckets}
        self._durations: Counter[float] = Counter()
        self._sizes: Counter[str] = Counter()
        self._rates: Counter[str] = Counter()
        self._rng = random.Random(0)

    def add(self, verdict: Verdict) -> None:
        if (refusal := verdict.refusal) is not None:
            self._reasons[refusal.kind] += 1
            if self._reasons[refusal.kind] <= NAMED_PER_REASON:
                example = self._clips.name(verdict.row) + (refusal.detail and f": {refusal.detail}")
                self._named.setdefault(refusal.kind, []).append(example)
        if (info := verdict.info) is not None:
            self._sizes[f"{info.width}x{info.height}"] += 1
            if info.duration:
                self._durations[float(f"{info.duration:.3g}")] += 1
                self._rates[f"{round(info.fps, 2):g} fps"] += 1
        for bucket in verdict.buckets:  # reservoir sampling, so that the sheet shows more than the first rows
            self._taken[bucket] += 1
            if len(shown := self._shown[bucket]) < SHEET_ROWS:
                shown.append(verdict.row)
            elif (place := self._rng.randrange(self._taken[bucket])) < SHEET_ROWS:
                shown[place] = verdict.row

    def lines(self, remarks: Sequence[str]) -> Iterator[str]:
        for listing, _, _ in self._clips.rows.parts:
            splits = f", in the splits {', '.join(sorted(listing.splits))}" if listing.splits else ""
            yield f"{listing.path}: {listing.layout} layout, {len(listing):,} rows{splits}"
            yield from (f"  {note}" for note in listing.notes)
            yield from (f"  Warning: {warning}" for warning in listing.warnings)
        unusable = self._reasons.total()
        yield ""
        yield f"{len(self._clips) - unusable:,} usable, {unusable:,} unusable"
        for kind, count in self._reasons.most_common():
            yield f"  {count:,} {kind}"
            yield from (f"    {example}" for example in self._named[kind])
        if strays := list(stray_masks(self._clips.rows.parts)):
            yield f"{len(strays):,} masks match no sample"
            yield from (f"    {path}" for path in strays[:NAMED_PER_REASON])
        if remarks:
            yield from ("", "Among the usable rows:", *(f"  {remark}" for remark in remarks))
        yield ""
        yield "Buckets, with held-out rows counted in:"
        yield from self._bucket_lines()
        yield ""
        if self._durations:
            yield f"Durations: {_spread(self._durations)}"
            yield f"Frame rates: {_most_common(self._rates)}"
        if self._sizes:
            yield f"Sizes: {_most_common(self._sizes)}"

    def _bucket_lines(self) -> Iterator[str]:
        fed: set[Bucket] = set()
        for bucket, count in self._taken.items():
            slots = [
                slot
                for slot in self._clips.slots
                if slot.fps == bucket.fps and bucket.frames in self._clips.lengths(slot)
            ]
            fed |= {*slots} if count else set()
            if not count and bucket.frames not in (slot.frames for slot in slots):
                continue  # a shorter length that nothing needs
            if self._batch_sizes == "auto":
                yield f"  {bucket}: {count:,} clips, in batches that training measures"
            else:
                sizes = dict.fromkeys(self._batch_sizes[str(slot.frames)] for slot in slots)
                batches = " or ".join(f"{-(-count // size):,} batches of {size}" for size in sizes)
                yield f"  {bucket}: {count:,} clips, {batches}"
        for frames, fps, _, _ in (slot for slot in self._clips.slots if slot not in fed):
            yield f"  Training would stop: nothing fills data.frame_lens {frames} at data.sample_fps {fps:g}"

    def sheet(self) -> np.ndarray | None:
        """Samples of every bucket as training loads them, or None if there are none."""
        filled = {bucket: rows for bucket, rows in self._shown.items() if rows}
        pictures = []
        for bucket, rows in filled.items():
            for row in self._rng.sample(rows, min(len(rows), max(1, SHEET_ROWS // len(filled)))):
                with suppress(Unusable):  # the file has changed since its verdict
                    sample = self._clips.load(row, bucket, np.random.default_rng(row))
                    frames = sample["video"].numpy()
                    if "loss_mask" in sample:  # what does not count is dimmed, and can still be made out
                        weights = sample["loss_mask"].numpy()[..., None] / np.float32(WHITE)
                        frames = (frames * (DIMMED + (1 - DIMMED) * weights)).astype(np.uint8)
                    pictures.append((frames, f"{bucket}: {sample['caption']}"))
                    if REJECTED in sample:
                        pictures.append((sample[REJECTED]["video"].numpy(), "rejected for the clip above"))
        return contact_sheet(pictures) if pictures else None


def _spread(seconds: Counter[float]) -> str:
    values = sorted(seconds)
    ranks = list(itertools.accumulate(seconds[value] for value in values))
    marks = {"shortest": 0, "10%": 0.1, "median": 0.5, "90%": 0.9, "longest": 1}
    return ", ".join(
        f"{name} {values[bisect.bisect_left(ranks, share * ranks[-1])]:g} s" for name, share in marks.items()
    )


def _most_common(counts: Counter[str]) -> str:
    common = counts.most_common(COMMON_VALUES)
    rest = counts.total() - sum(count for _, count in common)
    return ", ".join(f"{value} ({count:,})" for value, count in common + [("others", rest)] * bool(rest))
