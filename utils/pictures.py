"""Lays frames out for people to look at."""

import math
import textwrap
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

MIN_HEIGHT = 96  # smaller frames are enlarged
MIN_COLUMN = 96  # and so are narrower columns, to have room for the word "reconstruction"
FONT_SIZE, LINE_HEIGHT, MAX_LINES = 13, 16, 2
SHEET_FRAMES, SHEET_WIDTH, GAP = 8, 1600, 4
LABEL_SIZE, LABEL_GROUND = 12, (224, 224, 224)
LABEL_SHARE = 1 / 24  # the font's size by a column's width, since a wide picture is seen scaled down


def captioned(frames: np.ndarray, caption: str) -> np.ndarray:
    """uint8 `[frames, height, width, 3]`, with the caption on a strip below."""
    frames = _enlarged(frames)
    strip = _strip(caption, frames.shape[2])
    return np.concatenate([frames, np.broadcast_to(strip, (len(frames), *strip.shape))], axis=1)


def labelled(frames: np.ndarray, columns: Sequence[tuple[str, int]]) -> np.ndarray:
    """uint8 `[frames, height, width, 3]`, with a heading above each column: its label and its width."""
    narrowest = min(width for _, width in columns)
    factor = max(math.ceil(MIN_HEIGHT / frames.shape[1]), math.ceil(MIN_COLUMN / narrowest))
    size = max(LABEL_SIZE, round(LABEL_SHARE * narrowest * factor))
    font = ImageFont.load_default(size)
    line_height = 2 * round(size * LINE_HEIGHT / LABEL_SIZE / 2)  # even, as H.264 in a browser needs heights
    cells = [
        (_fitted(label, width * factor - 2 * GAP, font.getlength), width * factor) for label, width in columns
    ]
    height = max(len(lines) for lines, _ in cells) * line_height + GAP
    headings = [Image.new("RGB", (width, height), LABEL_GROUND) for _, width in cells]
    for heading, (lines, width) in zip(headings, cells, strict=True):
        draw = ImageDraw.Draw(heading)
        draw.line([(width - 1, 0), (width - 1, height)], fill="gray")
        for number, line in enumerate(lines):
            draw.text((width // 2, 1 + number * line_height), line, fill="black", font=font, anchor="ma")
    strip = np.hstack([np.asarray(heading) for heading in headings])
    frames = frames.repeat(factor, axis=1).repeat(factor, axis=2)
    return np.concatenate([np.broadcast_to(strip, (len(frames), *strip.shape)), frames], axis=1)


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


def _fitted(text: str, width: int, measure: Callable[[str], float]) -> list[str]:
    """All of the text, in lines of at most `width` pixels. Only a word that is too long is broken."""
    lines: list[str] = []
    for word in text.split():
        if lines and measure(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
            continue
        lines.append("")
        for letter in word:
            if measure(lines[-1] + letter) > width:
                lines.append("")
            lines[-1] += letter
    return lines


def _strip(text: str, width: int) -> np.ndarray:
    lines = textwrap.wrap(text, max(8, width // 7), max_lines=MAX_LINES, placeholder="...")
    image = Image.new("RGB", (width, max(1, len(lines)) * LINE_HEIGHT + GAP), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(FONT_SIZE)
    for number, line in enumerate(lines):
        draw.text((2, 1 + number * LINE_HEIGHT), line, fill="black", font=font)
    return np.asarray(image)
