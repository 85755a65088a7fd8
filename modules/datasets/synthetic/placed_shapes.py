"""The sample set for captioning: pictures of two coloured shapes, with two captions each."""

import json
import random
from pathlib import Path

import numpy as np

from ....utils.media.write import write_image
from .moving_shapes import COLOURS, GROUND, SHAPES, SIDE, distance_outside
from .sample_sets import write_once

SIZES = {"train": 1500, "val": 100, "test": 100}
#: Where the second shape lies from the first, and the words for either order.
RELATIONS = {(1, 0): ("left of", "right of"), (0, 1): ("above", "below")}


def write_sample_set(folder: Path) -> Path:
    """Write the set into `folder`, unless it is there. It is the same for every run."""
    return write_once(folder, "a sample set of shapes", _fill)


def _fill(folder: Path) -> None:
    rng = random.Random(0)
    for split, size in SIZES.items():
        (folder / split).mkdir()
        with (folder / split / "metadata.jsonl").open("w") as listing:
            for name in (f"{number:04d}.png" for number in range(size)):
                picture, captions = _scene(rng)
                write_image(folder / split / name, picture)
                listing.write(json.dumps({"file_name": name, "caption": captions}) + "\n")


def _scene(rng: random.Random) -> tuple[np.ndarray, list[str]]:
    (step, (forwards, backwards)), names = rng.choice(list(RELATIONS.items())), []
    picture, grid = np.full((SIDE, SIDE, 3), GROUND, float), np.arange(SIDE) + 0.5
    for side in (-1, 1):
        colour, shape = rng.choice(list(COLOURS)), rng.choice(SHAPES)
        x, y = (SIDE / 2 + side * axis * SIDE / 4 + rng.uniform(-4, 4) for axis in step)
        coverage = np.clip(0.5 - distance_outside(shape, grid[None] - x, grid[:, None] - y), 0, 1)[..., None]
        picture += coverage * (COLOURS[colour] - picture)
        names.append(f"a {colour} {shape}")
    captions = [f"{names[0]} {forwards} {names[1]}", f"{names[1]} {backwards} {names[0]}"]
    return picture.round().astype(np.uint8), captions
