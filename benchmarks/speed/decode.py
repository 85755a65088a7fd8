"""Reading a clip: open the file, find 16 frames at 8 fps, and scale them to cover a size."""

import importlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from cineloom import read_clip
from cineloom.utils.media.read import probe
from cineloom.utils.media.types import MediaFile

from .footage import write_footage
from .timing import Row, best_times, skipped, speedup

FRAMES, FPS, WINDOWS = 16, 8, 6
Size = tuple[int, int]


def frame_numbers(start: float, rate: float, frames: int = FRAMES) -> list[int]:
    return [int((start + k / FPS) * rate + 1e-6) for k in range(frames)]


def covering(source: Size, size: Size) -> Size:
    scale = max(size[0] / source[0], size[1] / source[1])
    return max(size[0], round(source[0] * scale)), max(size[1], round(source[1] * scale))


def centre(clip: np.ndarray, size: Size) -> np.ndarray:
    top, left = (round((clip.shape[1] - size[1]) / 2), round((clip.shape[2] - size[0]) / 2))
    return clip[:, top : top + size[1], left : left + size[0]]


def with_cineloom(path: Path, start: float, size: Size, scaled: Size) -> np.ndarray:
    os.utime(path)  # so that the file counts as new, and is surveyed and checked again
    return read_clip(path, FRAMES, FPS, start, size)


def with_decord(path: Path, start: float, size: Size, scaled: Size, frames: int = FRAMES) -> np.ndarray:
    """It scales while it decodes, which is its fastest way, and is told the source's size for free."""
    import decord

    reader = decord.VideoReader(str(path), width=scaled[0], height=scaled[1], num_threads=1)
    return centre(reader.get_batch(frame_numbers(start, reader.get_avg_fps(), frames)).asnumpy(), size)


def with_torchcodec(path: Path, start: float, size: Size, scaled: Size) -> np.ndarray:
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    options = {"dimension_order": "NHWC", "num_ffmpeg_threads": 1, "seek_mode": "approximate"}
    decoder = VideoDecoder(path, transforms=[Resize(scaled[::-1])], **options)
    return centre(
        decoder.get_frames_at(frame_numbers(start, decoder.metadata.average_fps)).data.numpy(), size
    )


def _read_all(reader: Callable[..., np.ndarray], path: Path, starts: list[float], *sizes: Size) -> None:
    for start in starts:
        reader(path, start, *sizes)


def compare(work: str, path: Path, size: Size, target: float) -> Iterator[Row]:
    info = probe(MediaFile(str(path)))
    sizes = size, covering((info.width, info.height), size)
    starts = (np.linspace(0, info.windows(FRAMES, FPS) - 1, WINDOWS).round() / FPS).tolist()
    readers, lacking = {"ours": with_cineloom}, {}
    for name, reader in {"decord": with_decord, "torchcodec": with_torchcodec}.items():
        try:
            importlib.import_module(name)
            theirs = reader(path, starts[1], *sizes).astype(float)
        except (ImportError, OSError, RuntimeError) as error:  # torchcodec needs FFmpeg's shared libraries
            lacking[name] = error
            continue
        assert np.abs(theirs - with_cineloom(path, starts[1], *sizes)).mean() < 4, (
            f"{name} reads other frames"
        )
        readers[name] = reader
    sides = {name: partial(_read_all, reader, path, starts, *sizes) for name, reader in readers.items()}
    times = {name: seconds / WINDOWS for name, seconds in best_times(sides, rounds=5).items()}
    for name in ("decord", "torchcodec"):
        if name in lacking:
            yield skipped(work, name, lacking[name])
        else:
            yield speedup(work, times["ours"], name, times[name], target if name == "decord" else None)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        large = write_footage(Path(scratch, "large.mp4"), (1280, 720), seconds=10)
        yield from compare("Read 16 frames, 720p to 448x256", large, (448, 256), 1.6)
        small = write_footage(Path(scratch, "small.mp4"), (320, 240), seconds=4)
        yield from compare("Read 16 frames, 320x240 to 256x256", small, (256, 256), 1)
        tiny = write_footage(Path(scratch, "tiny.mp4"), (64, 64), seconds=3, fps=25)
        yield from compare("Read 16 frames, 64x64 as they are", tiny, (64, 64), 1)
