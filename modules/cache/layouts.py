"""Which windows share an entry. That follows from what an encoder's output depends on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...utils.config.specs import promises
from ...utils.interfaces.components import AutoEncoder
from ...utils.interfaces.data import Bucket
from ...utils.media.types import MediaInfo

FILL_FRAMES = 64  # frames decoded at a time by `cineloom cache`, where each stands alone

Starts = Callable[[Bucket, MediaInfo], range]  # the frames at which a bucket's windows may start


class Place(NamedTuple):
    """Where a window's encoding lies."""

    key: str
    first: int = 0  # the number of its first record
    records: int | None = None  # how many, with a latent frame in each. None is one record with any tensor.
    opening: str | None = None  # the key of its first frame's encoding, if the model takes that
    frames: int = 1  # the window's, where it has an opening


@dataclass(frozen=True)
class ByWindow:
    """An entry for each start and length, which is right for any encoder."""

    compression: int = 1  # in time

    def latent_frames(self, frames: int) -> int:
        return 1 + (frames - 1) // self.compression

    def place(self, key: str, first: int, frames: int) -> Place:
        """`key` stands for the file, its framing and the encoder."""
        return Place(f"{key}/{frames} from {first}")

    def cover(
        self, buckets: Sequence[Bucket], info: MediaInfo, starts: Starts
    ) -> Iterator[tuple[Bucket, int]]:
        """Windows of a file, as a shape and a start, that give all that these buckets may ask for."""
        return ((bucket, first) for bucket in buckets for first in starts(bucket, info))


class ByStart(ByWindow):
    """An entry for each start. A causal encoder's shorter windows are its first records."""

    def place(self, key: str, first: int, frames: int) -> Place:
        return Place(f"{key}/from {first}", 0, self.latent_frames(frames))

    def cover(
        self, buckets: Sequence[Bucket], info: MediaInfo, starts: Starts
    ) -> Iterator[tuple[Bucket, int]]:
        windows = super().cover(sorted(buckets), info, starts)  # the longest come last
        return iter({(_grid(bucket, info), first): (bucket, first) for bucket, first in windows}.values())


class ByFrame(ByWindow):
    """One entry, with a record for each frame on the file's 1/fps grid."""

    def place(self, key: str, first: int, frames: int) -> Place:
        return Place(key, first, frames)

    def cover(
        self, buckets: Sequence[Bucket], info: MediaInfo, starts: Starts
    ) -> Iterator[tuple[Bucket, int]]:
        for grid in sorted({_grid(bucket, info) for bucket in buckets}):
            total = info.windows(1, grid.fps)
            for first in range(0, total, FILL_FRAMES):
                yield grid._replace(frames=min(FILL_FRAMES, total - first)), first


def layout_for(auto_encoder: AutoEncoder) -> ByWindow:
    if auto_encoder.per_frame:
        return ByFrame()
    return (ByStart if promises(type(auto_encoder), "is_causal") else ByWindow)(
        auto_encoder.temporal_compression
    )


def _grid(bucket: Bucket, info: MediaInfo) -> Bucket:
    """What a bucket has in common with those of other lengths. An image has no rate."""
    return bucket._replace(frames=1, fps=bucket.fps if info.duration else 1.0)
