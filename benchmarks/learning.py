"""Does a small recipe learn? Trains it, samples every caption, and reads the clips' pixels.

    python benchmarks/learning.py                      # the default recipe on its own sample set
    python benchmarks/learning.py --data other         # on other shapes, colours and words, by data.path
    python benchmarks/learning.py --cfg t2v_unet
    python benchmarks/learning.py --cfg t2i_small      # images have a colour, and no direction

The time is that of the whole `train` command: start-up, data, autoencoder, training and previews.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cineloom import read_clip
from cineloom.modules.datasets.synthetic import moving_shapes
from cineloom.utils.media.write import write_video

Colour = tuple[int, int, int]
MIN_TRAVEL = 0.1  # of the picture's width; a clip that moves less has no direction
MIN_CONTRAST = 60.0  # distance in RGB from the ground at which a pixel belongs to the shape


class Vocabulary(NamedTuple):
    colours: Mapping[str, Colour]
    shapes: Sequence[str]
    directions: Mapping[str, tuple[int, int]]
    template: str

    def captions(self) -> list[tuple[str, str, str, str]]:
        """Each caption, with its colour, shape and direction."""
        triples = itertools.product(self.colours, self.shapes, self.directions)
        return [(self.template.format(colour=c, shape=s, direction=d), c, s, d) for c, s, d in triples]


SAMPLE = Vocabulary(
    moving_shapes.COLOURS,
    moving_shapes.SHAPES,
    moving_shapes.DIRECTIONS,
    "a {colour} {shape} moving {direction}",
)
OTHER = Vocabulary(
    {
        "orange": (245, 140, 20),
        "violet": (140, 40, 200),
        "teal": (0, 150, 150),
        "black": (15, 15, 15),
        "pink": (250, 90, 160),
    },
    ("ring", "cross", "diamond"),
    {"northeast": (1, -1), "northwest": (-1, -1), "southeast": (1, 1), "southwest": (-1, 1)},
    "heading {direction}, one {shape} drifts by, painted {colour}",
)


def other_shape(name: str, dx: np.ndarray, dy: np.ndarray) -> np.ndarray:
    """Whether points lie in the shape, given their places from its centre in a picture of 80 pixels."""
    dx, dy = np.abs(dx), np.abs(dy)
    return {
        "ring": np.abs(np.hypot(dx, dy) - 10) < 4.5,
        "cross": (np.maximum(dx, dy) < 14) & (np.minimum(dx, dy) < 5),
        "diamond": dx + dy < 15,
    }[name]


def write_other_set(folder: Path, per_caption: int = 8) -> Path:
    """Unlike the sample set: a pale ground, diagonal motion, 80x80 at 12 fps, as a VGen list."""
    folder.mkdir(parents=True)
    rng, lines = np.random.default_rng(1), []
    y, x = np.mgrid[:80, :80] + 0.5
    for number, (caption, colour, shape, direction) in enumerate(OTHER.captions() * per_caption):
        middle, frames = 40 + rng.uniform(-8, 8, 2), []
        for frame in range(15):
            cx, cy = middle + 2.4 * (frame - 7) * np.array(OTHER.directions[direction])
            inside = other_shape(shape, x - cx, y - cy)
            frames.append(np.where(inside[..., None], OTHER.colours[colour], (215, 215, 205)))
        write_video(folder / f"{number}.mp4", np.array(frames, np.uint8), 12)
        lines.append(f"{number}.mp4|||{caption}\n")
    (folder / "list.txt").write_text("".join(lines))
    return folder / "list.txt"


def find_shape(clip: np.ndarray) -> np.ndarray | None:
    """bool `[frames, height, width]`, or None if some frame shows no shape."""
    pixels = clip.astype(float)
    contrast = np.linalg.norm(pixels - np.median(pixels, axis=(0, 1, 2)), axis=-1)
    shape = contrast > max(MIN_CONTRAST, 0.6 * np.percentile(contrast, 99))
    return None if shape.sum(axis=(1, 2)).min() < 4 else shape


def centres(clip: np.ndarray) -> np.ndarray | None:
    """The shape's x and y in each frame."""
    shape = find_shape(clip)
    return None if shape is None else np.array([np.argwhere(mask).mean(axis=0)[::-1] for mask in shape])


def observe(clip: np.ndarray, words: Vocabulary) -> tuple[str | None, str | None]:
    """The colour and the direction that a clip shows, or None for one that it does not show."""
    if (shape := find_shape(clip)) is None:
        return None, None
    seen = np.median(clip[shape], axis=0)
    colour = min(words.colours, key=lambda name: float(np.linalg.norm(seen - words.colours[name])))
    if len(clip) == 1:
        return colour, None

    travel = np.polyfit(np.linspace(0, 1, len(clip)), centres(clip), 1)[0]
    if np.linalg.norm(travel) < MIN_TRAVEL * clip.shape[2]:
        return colour, None
    return colour, max(words.directions, key=lambda name: float(travel @ words.directions[name]))


def score(
    clips: Sequence[np.ndarray], asked: Sequence[tuple[str, ...]], words: Vocabulary
) -> dict[str, float]:
    """The shares of clips that have their prompt's colour, and its direction."""
    seen = [observe(clip, words) for clip in clips]
    shares = {
        "colour": float(np.mean([found[0] == wish[1] for found, wish in zip(seen, asked, strict=True)])),
        "direction": float(np.mean([found[1] == wish[3] for found, wish in zip(seen, asked, strict=True)])),
    }
    return shares if len(clips[0]) > 1 else {"colour": shares["colour"]}


def steady(clips: Sequence[np.ndarray], asked: Sequence[tuple[str, ...]], words: Vocabulary) -> float:
    """The share of clips in which every frame has the prompt's colour. `score` overlooks a flicker."""
    pairs = zip(clips, asked, strict=True)
    return float(np.mean([all(observe(f[None], words)[0] == wish[1] for f in clip) for clip, wish in pairs]))


def outline(clip: np.ndarray) -> str | None:
    """Which of the other set's shapes, drawn at the place of the clip's, is most like its frames."""
    if (places := centres(clip)) is None:
        return None
    contrast = np.linalg.norm(clip - np.median(clip, axis=(0, 1, 2)), axis=-1)
    side = clip.shape[1]
    y, x = (np.mgrid[: 4 * side, : 4 * side] + 0.5) / 4 - 0.5

    def likeness(name: str) -> float:
        fine = np.array([other_shape(name, (x - cx) * 80 / side, (y - cy) * 80 / side) for cx, cy in places])
        drawn = fine.reshape(len(clip), side, 4, side, 4).mean(axis=(2, 4))
        return float(np.corrcoef(drawn.ravel(), contrast.ravel())[0, 1])

    return max(OTHER.shapes, key=likeness)


def read_sample(path: Path) -> np.ndarray:
    return (
        np.asarray(Image.open(path).convert("RGB"))[None] if path.suffix == ".png" else read_clip(path, 8, 8)
    )


def cineloom(*arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", "cineloom", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cfg", default="t2v")
    parser.add_argument("--data", choices=["sample", "other"], default="sample")
    parser.add_argument("--repeats", type=int, default=4, help="clips per caption")
    parser.add_argument("--keep", type=Path, help="a new folder for the run and the clips")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists; a resumed run's time would mean nothing")

    with tempfile.TemporaryDirectory() as scratch:
        folder, words = options.keep or Path(scratch), OTHER if options.data == "other" else SAMPLE
        data = [f"data.path={write_other_set(folder / 'data')}"] if words is OTHER else []
        started = time.perf_counter()
        cineloom("train", "--cfg", options.cfg, f"run_dir={folder / 'run'}", *data, *options.overrides)
        minutes = (time.perf_counter() - started) / 60

        asked = words.captions() * options.repeats
        (folder / "prompts.txt").write_text("".join(f"{caption}\n" for caption, *_ in asked))
        cineloom("sample", folder / "run", "--prompts", folder / "prompts.txt", "--out", folder / "clips")
        clips = [read_sample(path) for path in sorted((folder / "clips").glob("[0-9]*"))]
    shares = score(clips, asked, words) | {"every_frame": steady(clips, asked, words)}
    print(json.dumps({"minutes": round(minutes, 2), "clips": len(clips)} | shares))


if __name__ == "__main__":
    main()
