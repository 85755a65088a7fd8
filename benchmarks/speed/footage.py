"""Video files to time with: textured, moving and noisy, and encoded with x264's defaults."""

from pathlib import Path

import av
import numpy as np
from PIL import Image


def write_footage(path: Path, size: tuple[int, int], seconds: float, fps: int = 30, seed: int = 0) -> Path:
    """A pan over a landscape of noise at several scales, with a second one crossing it."""
    (width, height), rng, count = size, np.random.default_rng(seed), round(seconds * fps)
    step = max(1, width // 400)
    ground, thing = (_texture(rng, width + step * count, height + count) for _ in range(2))
    with av.open(str(path), "w") as out:
        stream = out.add_stream("libx264", fps)
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        for n in range(count):
            frame = ground[n // 2 :, step * n :][:height, :width].copy()
            left = (width // 2) * (count - n) // count
            frame[height // 4 :, left:][: height // 2, : width // 3] = thing[n:][: height // 2, : width // 3]
            frame += rng.integers(0, 5, (height, width, 1), np.uint8)
            out.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        out.mux(stream.encode(None))
    return path


def _texture(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    layers = (
        weight * np.asarray(_noise(rng, width // cell + 2, height // cell + 2).resize((width, height)), float)
        for cell, weight in ((128, 0.55), (24, 0.25), (4, 0.15))
    )
    return sum(layers).astype(np.uint8)


def _noise(rng: np.random.Generator, width: int, height: int) -> Image.Image:
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
