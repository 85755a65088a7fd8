"""Lays frames out for people to look at."""

import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

MIN_HEIGHT = 96  # smaller frames are enlarged
FONT_SIZE, LINE_HEIGHT, MAX_LINES = 13, 16, 2
SHEET_FRAMES, SHEET_WIDTH, GAP = 8, 1600, 4


def captioned(frames: np.ndarray, caption: str) -> np.ndarray:
    """uint8 `[frames, height, width, 3]`, with the caption on a strip below."""
    frames = _enlarged(frames)
    strip = _strip(caption, frames.shape[2])
    return np.concatenate([frames, np.broadcast_to(strip, (len(frames), *strip.shape))], axis=1)


def contact_sheet(clips: Sequence[tuple[np.ndarray, str]]) -> np.ndarray:
    """One picture with a row for each clip: evenly spaced frames, above the caption."""
    rows = []
    for frames, _ in clips:
        frames = _enlarged(frames)
        count = min(len(frames), SHEET_FRAMES, max(2, SHEET_WIDTH // frames.shape[2]))
        chosen = frames[np.linspace(0, len(frames) - 1, count).round().astype(int)]
        rows.append(
            np.hstack([np.pad(frame, ((0, 0), (0, GAP), (0, 0)), constant_values=255) for frame in chosen])
        )
    width = max(400, *(row.shape[1] for row in rows))
    padded = [np.pad(row, ((0, 0), (0, width - row.shape[1]), (0, 0)), constant_values=255) for row in rows]
    return np.vstack(
        [part for row, (_, text) in zip(padded, clips, strict=True) for part in (row, _strip(text, width))]
    )


def _enlarged(frames: np.ndarray) -> np.ndarray:
    factor = -(-MIN_HEIGHT // frames.shape[1])
    return frames.repeat(factor, axis=1).repeat(factor, axis=2)


def _strip(text: str, width: int) -> np.ndarray:
    lines = textwrap.wrap(text, max(8, width // 7), max_lines=MAX_LINES, placeholder="...")
    image = Image.new("RGB", (width, max(1, len(lines)) * LINE_HEIGHT + GAP), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(FONT_SIZE)
    for number, line in enumerate(lines):
        draw.text((2, 1 + number * LINE_HEIGHT), line, fill="black", font=font)
    return np.asarray(image)
