"""What a scan keeps of a video: a thumbnail of each frame, and the scores and stills of some.

A stretch is one Parquet file. Thumbnails are read a block at a time, so a long video takes little memory.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import LRUCache
from numpy.typing import NDArray

from ...utils.files import replacing, sync
from ...utils.media.picture import Pixels

THUMBNAIL = 32
"""Its width and height, whatever the picture's shape."""

BLACK, WHITE = 16, 235
"""In a thumbnail's luma."""

_BLOCK_FRAMES = 512
_PLANES = THUMBNAIL * 3 // 2, THUMBNAIL  # I420: the luma, above both planes of chroma
_SCORES = ("sharpness", "exposure", "motion")
_SCHEMA = pa.schema(
    {"time": pa.float64(), "thumbnail": pa.binary(_PLANES[0] * _PLANES[1]), "still": pa.binary()}
    | {"sides": pa.list_(pa.int32())}
    | dict.fromkeys(_SCORES, pa.float32())
)


class TraceWriter:
    def __init__(self, file: pq.ParquetWriter) -> None:
        self._file = file
        self._rows: list[dict[str, Any]] = []
        self._last = np.zeros(_PLANES, np.uint8)

    def add(self, time: float, thumbnail: Pixels, scores: dict[str, Any]) -> None:
        planes = np.asarray(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2YUV_I420), np.uint8)
        change, self._last = planes - self._last if self._rows else planes, planes  # it compresses better
        self._rows.append({"time": time, "thumbnail": change.tobytes(), **scores})
        if len(self._rows) == _BLOCK_FRAMES:
            self.flush()

    def fail(self, why: str) -> None:
        """Record that the rest of the stretch does not decode."""
        self._file.add_key_value_metadata({"fault": why})

    def flush(self) -> None:
        if self._rows:
            self._file.write_table(pa.Table.from_pylist(self._rows, _SCHEMA))
            self._rows = []


@contextmanager
def writing_trace(path: Path) -> Iterator[TraceWriter]:
    with replacing(path) as temporary:
        options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
        with temporary.open("wb") as out, pq.ParquetWriter(out, _SCHEMA, **options) as file:
            yield (writer := TraceWriter(file))
            writer.flush()
        sync(temporary)


class Trace:
    """Consecutive stretches of one video. Frames are numbered through all of them."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._blocks: list[tuple[Path, int]] = []
        times = [np.zeros(0)]
        for path in paths:
            with _opened(path) as file:
                for number in range(file.num_row_groups):
                    self._blocks.append((path, number))
                    times.append(np.array(file.read_row_group(number, ["time"], use_threads=False)["time"]))
        self.times = np.concatenate(times)
        """Of each frame, in seconds after the video's first."""
        self._starts = list(accumulate(map(len, times)))
        self._held: LRUCache[tuple[int, str], NDArray[Any]] = LRUCache(24)

    def __len__(self) -> int:
        return len(self.times)

    def luma(self, first: int, end: int) -> Pixels:
        """[frames, THUMBNAIL, THUMBNAIL]."""
        return self._column("thumbnail", first, end)[:, :THUMBNAIL]

    def picture(self, frame: int) -> Pixels:
        """A thumbnail as OpenCV has pictures: BGR."""
        planes = self._column("thumbnail", frame, frame + 1)[0]
        return np.asarray(cv2.cvtColor(planes, cv2.COLOR_YUV2BGR_I420), np.uint8)

    def scores(self, name: str, first: int, end: int) -> NDArray[Any]:
        """A score, `sides` or `still` of each frame: NaN or None where a frame has none."""
        return self._column(name, first, end)

    def _column(self, name: str, first: int, end: int) -> NDArray[Any]:
        low, high = (bisect_right(self._starts, frame) - 1 for frame in (first, end - 1))
        parts = [
            self._block(block, name)[max(0, first - self._starts[block]) : end - self._starts[block]]
            for block in range(low, high + 1)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _block(self, block: int, name: str) -> NDArray[Any]:
        if (block, name) not in self._held:
            path, number = self._blocks[block]
            with _opened(path) as file:
                values = file.read_row_group(number, [name], use_threads=False)[name].combine_chunks()
            if name == "thumbnail":
                changes = np.frombuffer(values.buffers()[1], np.uint8, len(values) * values.type.byte_width)
                self._held[block, name] = changes.reshape(-1, *_PLANES).cumsum(0, np.uint8)
            else:
                self._held[block, name] = values.to_numpy(zero_copy_only=False)
        return self._held[block, name]


def fault_of(path: Path) -> str | None:
    """Why a stretch's trace ends early."""
    with _opened(path) as file:
        why: bytes | None = file.metadata.metadata.get(b"fault")
    return None if why is None else why.decode()


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    with path.open("rb") as source:
        yield pq.ParquetFile(source)
