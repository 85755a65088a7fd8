"""Stitches real clips into reels with cuts, fades, flashes, bars, black, stills and re-encoded repeats."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

Size = tuple[int, int]

_ALSO = ("flipping_a_pancake.mkv", "realshort.mp4")  # of formats/: real, and a single shot each
_OWN_BARS = {"v_PlayingGuitar_g07_c01.avi": slice(31, -31)}
_KINDS = {"good": 0.66, "black": 0.06, "still": 0.08, "repeat": 0.14, "short": 0.06}
_JOINS = {"cut": 0.8, "black": 0.1, "white": 0.03, "dissolve": 0.07}


class Take(NamedTuple):
    """A stretch of a source clip, in seconds."""

    source: Path
    start: float
    end: float
    view: int = 0
    """0 is the whole picture. Others are parts of it, turned and mirrored, which pass for other footage."""


@dataclass(frozen=True)
class Segment:
    """What a reel holds from frame `first` up to `end`. A `fade` is a passage between two others."""

    kind: str
    first: int = 0
    end: int = 0
    take: Take | None = None
    box: tuple[int, int, int, int] | None = None


@dataclass(frozen=True)
class Reel:
    path: Path
    fps: int
    segments: list[Segment]


def stitch(
    clips: Path, folder: Path, seed: int, formats: list[tuple[Size, int]], view: int = 0
) -> list[Reel]:
    """One reel for each size and frame rate. Among them, each stretch of a clip is a good shot only once."""
    rng, shown = np.random.default_rng(seed), []
    takes = [take._replace(view=view) for take in _takes(clips, rng)]
    folder.mkdir(parents=True, exist_ok=True)
    reels = []
    for number, (size, fps) in enumerate(formats):
        reel = Reel(folder / f"reel_{number}.mp4", fps, [])
        parts = _parts(takes[number :: len(formats)], shown, size, fps, rng)
        encode(reel.path, _joined(parts, reel, rng), size, fps, crf=int(rng.integers(20, 28)))
        reels.append(reel)
    return reels


def encode(file: Path | io.BytesIO, frames: Iterator[np.ndarray], size: Size, fps: int, crf: int) -> None:
    options = {"crf": str(crf), "preset": "veryfast", "x264-params": "stitchable=1"}
    with av.open(file, "w", "mp4") as out:
        stream = out.add_stream("libx264", fps, options)
        (stream.width, stream.height), stream.pix_fmt = size, "yuv420p"
        for frame in frames:
            planes = cv2.cvtColor(frame, cv2.COLOR_RGB2YUV_I420)
            out.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        out.mux(stream.encode(None))


def _takes(clips: Path, rng: np.random.Generator) -> list[Take]:
    """Long clips are divided. Of the mirror pairs of actions, a third are there on both sides."""
    lines = (clips / "actions" / "metadata.jsonl").read_text().splitlines()
    pairs = {tuple(sorted((row["file_name"], row["mirror_of"]))) for row in map(json.loads, lines)}
    names = [name for pair in sorted(pairs) for name in rng.permutation(pair)[: 1 + (rng.random() < 1 / 3)]]
    sources = [clips / "actions" / name for name in names] + [clips / "formats" / name for name in _ALSO]
    sources += [path for path in sorted((clips / "mixed").iterdir()) if path.suffix != ".txt"]
    takes = []
    for source in sources:
        frames, fps = _decoded(source)
        edges = np.linspace(0, len(frames) / fps, max(1, int(len(frames) / fps / rng.uniform(2.4, 4))) + 1)
        takes += [Take(source, start, end) for start, end in pairwise(edges)]
    return [takes[index] for index in rng.permutation(len(takes))]


def _parts(
    takes: list[Take], shown: list[Take], size: Size, fps: int, rng: np.random.Generator
) -> Iterator[tuple[Segment, list[np.ndarray]]]:
    """Neighbours never come from one clip, since what lies between two such is not always a cut."""
    everything, takes, last = list(takes), list(takes), None
    while takes:
        kind = str(rng.choice(list(_KINDS), p=list(_KINDS.values())))
        among = {"good": takes, "repeat": shown}.get(kind, everything)
        others = [take for take in among if take.source != last]
        if not others or (kind == "black" and last is None):
            continue
        take = others[0] if kind == "good" else others[rng.integers(len(others))]
        frames = _played(take, fps)
        if kind == "good":
            takes.remove(take)
            shown.append(take)
        elif kind == "black":
            grain = rng.choice([1, 8])
            frames = [
                rng.integers(0, grain, (*size[::-1], 3), np.uint8) for _ in range(rng.integers(fps, 3 * fps))
            ]
        elif kind == "still":
            frames = _still(frames[rng.integers(len(frames))], int(fps * rng.uniform(1.5, 4)), rng)
        elif kind == "short":
            frames = frames[: int(fps * rng.uniform(0.2, 0.6))]
        else:
            frames = _degraded(frames, fps, rng)
        if kind != "black" and len(frames) > 1.5 * fps and rng.random() < 0.15:
            frames = _flashed(frames, rng)
        box, frames = _framed(frames, size, has_bars=kind != "black" and rng.random() < 0.3, rng=rng)
        last = None if kind == "black" else take.source
        yield Segment(kind, take=take, box=box), frames


def _joined(
    parts: Iterator[tuple[Segment, list[np.ndarray]]], reel: Reel, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """The reel's frames. Its segments are filled in as they pass."""

    def passing(segment: Segment, frames: list[np.ndarray]) -> list[np.ndarray]:
        first = reel.segments[-1].end if reel.segments else 0
        reel.segments.append(replace(segment, first=first, end=first + len(frames)))
        return frames

    before, held = next(parts)
    for segment, frames in parts:
        join, count = (
            rng.choice(list(_JOINS), p=list(_JOINS.values())),
            int(reel.fps * rng.uniform(0.25, 0.9)),
        )
        if (
            join == "cut"
            or min(len(held), len(frames)) < count + 1.4 * reel.fps
            or "black" in (before.kind, segment.kind)
        ):
            yield from passing(before, held)
        else:
            yield from passing(before, held[:-count])
            yield from passing(Segment("fade"), _fade(held[-count:], frames[:count], join, rng))
            frames = frames[count:]
        before, held = segment, frames
    yield from passing(before, held)


def _fade(
    out: list[np.ndarray], into: list[np.ndarray], join: str, rng: np.random.Generator
) -> list[np.ndarray]:
    def blend(old: list[np.ndarray], new: list[np.ndarray]) -> list[np.ndarray]:
        shares = np.linspace(0, 1, len(old) + 2)[1:-1]
        return [
            cv2.addWeighted(a, 1 - share, b, share, 0) for a, b, share in zip(old, new, shares, strict=True)
        ]

    if join == "dissolve":
        return blend(out, into)
    blank = [np.full_like(out[0], 255 * (join == "white"))] * len(out)
    return blend(out, blank) + blank[: rng.choice([0, 1, 4])] + blend(blank, into)


@cache
def _decoded(source: Path) -> tuple[list[np.ndarray], float]:
    with av.open(str(source), metadata_errors="ignore") as container:
        stream = container.streams.video[0]
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream)]
        return [frame[_OWN_BARS.get(source.name, slice(None))] for frame in frames], float(
            stream.average_rate
        )


def _played(take: Take, fps: int) -> list[np.ndarray]:
    """At the clip's own speed, so that a slower one repeats frames."""
    frames, own = _decoded(take.source)
    times = np.arange(take.start, take.end - 1e-3, 1 / fps)
    return [_viewed(frames[int(time * own + 1e-6)], take.view) for time in times]


def _viewed(frame: np.ndarray, view: int) -> np.ndarray:
    if view >= 8:
        frame = frame[len(frame) // 4 :, frame.shape[1] // 4 :]
    return np.ascontiguousarray(np.rot90(frame, view % 4)[:, :: -1 if view & 4 else 1])


def _still(frame: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    grain = rng.choice([0, 2]) if frame.shape[0] > 64 else 0
    return [(frame + rng.normal(0, grain, frame.shape)).clip(0, 255).astype(np.uint8) for _ in range(count)]


def _degraded(frames: list[np.ndarray], fps: int, rng: np.random.Generator) -> list[np.ndarray]:
    """A copy as it comes back from the web: trimmed, smaller, graded a little and compressed hard."""
    spare = max(0, min(len(frames) // 5, len(frames) - int(1.4 * fps)))
    frames = frames[rng.integers(spare // 2 + 1) : len(frames) - rng.integers(spare // 2 + 1)]
    scale, gain = rng.uniform(0.5, 1), rng.uniform(0.9, 1.1)
    width, height = (max(64, int(side * scale) // 2 * 2) for side in frames[0].shape[1::-1])
    smaller = (cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA) for frame in frames)
    graded = (cv2.convertScaleAbs(frame, alpha=gain) for frame in smaller)
    encode(file := io.BytesIO(), graded, (width, height), fps, crf=int(rng.integers(26, 35)))
    with av.open(io.BytesIO(file.getvalue())) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def _flashed(frames: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    frames, light = list(frames), rng.choice([80, 160, 255])
    at = int(len(frames) * rng.uniform(0.42, 0.55))
    for step in range(rng.integers(1, 4)):
        added = light if light == 255 else light // (step + 1)
        frames[at + step] = cv2.add(frames[at + step], np.full_like(frames[at], added))
    return frames


def _framed(
    frames: list[np.ndarray], size: Size, has_bars: bool, rng: np.random.Generator
) -> tuple[tuple[int, int, int, int], list[np.ndarray]]:
    width, height = size
    if has_bars and rng.random() < 0.5:
        width = int(width * rng.choice([0.42, 0.56, 0.75])) // 2 * 2
    elif has_bars:
        height = int(height * rng.choice([0.74, 0.86])) // 2 * 2
    x, y = (size[0] - width) // 2, (size[1] - height) // 2
    borders = y, size[1] - height - y, x, size[0] - width - x
    scaled = (cv2.resize(frame, (width, height)) for frame in frames)
    return (x, y, width, height), [
        cv2.copyMakeBorder(frame, *borders, cv2.BORDER_CONSTANT) for frame in scaled
    ]
