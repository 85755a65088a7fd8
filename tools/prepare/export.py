"""`--export`: each kept shot as a file of its own, for programs that know no spans. It runs in a decoder."""

from collections.abc import Iterator
from pathlib import Path

from ...utils.media.picture import Pixels
from ...utils.media.read import probe, read
from ...utils.media.types import Crop, MediaFile, Progress
from ...utils.media.write import write_frames

_BATCH_BYTES = 1 << 27


def encode(file: MediaFile, path: Path, progress: Progress) -> None:
    """At the file's mean frame rate, and with even sides, which all players take."""
    info, fps = probe(file, progress), probe(file.whole(), progress).fps
    size = max(2, info.width // 2 * 2), max(2, info.height // 2 * 2)
    count, batch = max(1, int(info.duration * fps + 0.5)), max(1, _BATCH_BYTES // (3 * size[0] * size[1]))
    lead = min(0.25 / fps, info.duration / 2)  # so that rounded timestamps do not repeat or skip a frame

    def frames() -> Iterator[Pixels]:
        for first in range(0, count, batch):
            for frame in read(file, min(batch, count - first), fps, lead + first / fps, size, Crop(), "av"):
                progress()
                yield frame

    write_frames(path, frames(), fps)
