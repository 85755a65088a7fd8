"""The sample set: coloured shapes that move across a dark ground, as MP4 files with captions."""

import itertools
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ....utils.media.write import write_video
from .sample_sets import write_once

SIDE, FRAMES, FPS = 64, 10, 8
RADIUS, SPEED = 11.0, 3.6  # in pixels, and pixels per frame
GROUND = (24, 24, 32)

COLOURS = {"red": (230, 50, 50), "green": (50, 200, 70), "blue": (60, 100, 240), "yellow": (240, 220, 50)}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
SHAPES = ("circle", "square", "triangle")
CLIPS_PER_CAPTION = 12


def write_sample_set(folder: Path) -> Path:
    """Write the set into `folder`, unless it is there. It is the same for every run."""
    return write_once(folder, "a sample set of moving shapes", _fill)


def _fill(folder: Path) -> None:
    rng = random.Random(0)
    for colour, shape, direction, number in itertools.product(
        COLOURS, SHAPES, DIRECTIONS, range(CLIPS_PER_CAPTION)
    ):
        path = folder / f"{colour}_{shape}_{direction}_{number:02d}.mp4"
        frames = draw_clip(COLOURS[colour], partial(distance_outside, shape), DIRECTIONS[direction], rng)
        write_video(path, frames, FPS)
        path.with_suffix(".txt").write_text(f"a {colour} {shape} moving {direction}\n")


def draw_clip(
    colour: tuple[int, int, int],
    outside: Callable[[np.ndarray, np.ndarray], np.ndarray],
    direction: tuple[int, int],
    rng: random.Random,
) -> np.ndarray:
    """uint8 `[FRAMES, SIDE, SIDE, 3]`. The shape stays whole within the picture."""
    velocity = SPEED * np.array(direction)
    slack = SIDE / 2 - RADIUS - np.abs(velocity) * (FRAMES - 1) / 2
    middle = SIDE / 2 + slack * np.array([2 * rng.random() - 1, 2 * rng.random() - 1])
    centres = middle + velocity * (np.arange(FRAMES)[:, None] - (FRAMES - 1) / 2)
    grid = np.arange(SIDE) + 0.5
    x, y = grid[None, None, :] - centres[:, 0, None, None], grid[None, :, None] - centres[:, 1, None, None]
    coverage = np.clip(0.5 - outside(x, y), 0, 1)[..., None]
    frames: np.ndarray = np.round(coverage * colour + (1 - coverage) * GROUND).astype(np.uint8)
    return frames


def distance_outside(shape: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """About how far each point lies outside the shape."""
    if shape == "circle":
        distance = np.hypot(x, y) - RADIUS
    elif shape == "square":
        distance = np.maximum(np.abs(x), np.abs(y)) - 0.9 * RADIUS
    else:
        distance = np.maximum(y - RADIUS, (2 * np.abs(x) - y - RADIUS) / np.sqrt(5))
    return np.asarray(distance)
