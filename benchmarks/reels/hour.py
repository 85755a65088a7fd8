"""An hour of 720p in one file, and its first tenth in another."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import cycle
from pathlib import Path

import av

from .stitching import stitch

SIZE, FPS, SECONDS = (1280, 720), 25, 3600
PARTS = 5  # of about five minutes each. They are played again until the hour is full.


def write_hour(clips: Path, folder: Path) -> tuple[Path, Path]:
    """The folders of the hour and of the tenth. Files that are there already are used again."""
    hour, tenth = folder / "hour" / "hour.mp4", folder / "tenth" / "tenth.mp4"
    if not (hour.exists() and tenth.exists()):
        parts = [
            stitch(clips, folder / f"part_{view}", 200 + view, [(SIZE, FPS)], view)[0].path
            for view in range(PARTS)
        ]
        _join(parts, hour, SECONDS * FPS)
        _join(parts, tenth, SECONDS * FPS // 10)
    return hour.parent, tenth.parent


def _join(parts: Sequence[Path], path: Path, frames: int) -> None:
    """Up to the first keyframe after so many frames."""
    path.parent.mkdir(exist_ok=True)
    with av.open(str(parts[0])) as first, av.open(str(path), "w") as out:
        stream, done = out.add_stream_from_template(first.streams.video[0]), 0
        for part in cycle(parts):
            with av.open(str(part)) as source:
                video = source.streams.video[0]
                shift = int(Fraction(done, FPS) / video.time_base)
                for packet in source.demux(video):
                    if packet.dts is None:
                        continue
                    if done >= frames and packet.is_keyframe:
                        return
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    out.mux(packet)
                    done += 1
