"""Sets of moving shapes, and measures that read a clip's colour, outline and direction from its pixels."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cineloom.modules.datasets.synthetic import moving_shapes
from cineloom.utils.media.write import write_video

Colour = tuple[int, int, int]
#: Whether points lie in the named shape, given their places from its middle in pixels of its set.
Inside = Callable[[str, np.ndarray, np.ndarray], np.ndarray]

MIN_TRAVEL = 0.1  # of the picture's width; a clip that moves less has no direction
MIN_CONTRAST = 60.0  # distance in RGB from the ground at which a pixel belongs to the shape
FINE = 4  # points along a pixel's side at which a template is drawn


class Vocabulary(NamedTuple):
    colours: Mapping[str, Colour]
    shapes: Sequence[str]
    directions: Mapping[str, tuple[int, int]]
    template: str
    inside: Inside
    side: int
    ground: Colour

    def captions(self) -> list[tuple[str, str, str, str]]:
        """Each caption, with its colour, shape and direction."""
        triples = itertools.product(self.colours, self.shapes, self.directions)
        return [(self.template.format(colour=c, shape=s, direction=d), c, s, d) for c, s, d in triples]


def _sample_shape(name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return moving_shapes.distance_outside(name, x, y) < 0


def _other_shape(name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x, y = np.abs(x), np.abs(y)
    if name == "ring":
        return np.abs(np.hypot(x, y) - 10) < 4.5
    return (np.maximum(x, y) < 14) & (np.minimum(x, y) < 5) if name == "cross" else x + y < 15


def _unseen_shape(name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if name == "star":
        return np.hypot(x, y) < 14 + 4.5 * np.cos(5 * np.arctan2(x, -y))
    if name == "hexagon":
        return np.maximum(np.abs(y), 0.866 * np.abs(x) + np.abs(y) / 2) < 14.5
    return (np.abs(y) < 16) & (np.abs(x) < 4 + 0.75 * np.abs(y))


SAMPLE = Vocabulary(
    moving_shapes.COLOURS,
    moving_shapes.SHAPES,
    moving_shapes.DIRECTIONS,
    "a {colour} {shape} moving {direction}",
    _sample_shape,
    moving_shapes.SIDE,
    moving_shapes.GROUND,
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
    _other_shape,
    80,
    (215, 215, 205),
)
#: No setting of a recipe is chosen on this one.
UNSEEN = Vocabulary(
    {"white": (240, 240, 240), "cyan": (40, 220, 230), "magenta": (230, 50, 210), "amber": (250, 175, 30)},
    ("star", "hexagon", "hourglass"),
    {"rises": (0, -1), "sinks": (0, 1), "advances": (1, 0), "retreats": (-1, 0)},
    "the {shape} is {colour} and it {direction} slowly",
    _unseen_shape,
    96,
    (30, 70, 50),
)
SETS = {"sample": SAMPLE, "other": OTHER, "unseen": UNSEEN}


def write_set(folder: Path, words: Vocabulary, per_caption: int = 8) -> Path:
    """Unlike the sample set, it has 15 frames at 12 fps with hard edges, and is a VGen list."""
    folder.mkdir(parents=True)
    rng, lines, side = np.random.default_rng(1), [], words.side
    y, x = np.mgrid[:side, :side] + 0.5
    for number, (caption, colour, shape, direction) in enumerate(words.captions() * per_caption):
        middle, frames = side * (0.5 + rng.uniform(-0.1, 0.1, 2)), []
        for frame in range(15):
            cx, cy = middle + 0.03 * side * (frame - 7) * np.array(words.directions[direction])
            inside = words.inside(shape, x - cx, y - cy)
            frames.append(np.where(inside[..., None], words.colours[colour], words.ground))
        write_video(folder / f"{number}.mp4", np.array(frames, np.uint8), 12)
        lines.append(f"{number}.mp4|||{caption}\n")
    (folder / "list.txt").write_text("".join(lines))
    return folder / "list.txt"


def _contrast(clip: np.ndarray) -> np.ndarray:
    return np.linalg.norm(clip - np.median(clip, axis=(0, 1, 2)), axis=-1)


def find_shape(clip: np.ndarray) -> np.ndarray | None:
    """bool `[frames, height, width]`, or None if some frame shows no shape."""
    contrast = _contrast(clip)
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


def outline(clip: np.ndarray, words: Vocabulary) -> str | None:
    """The shape that, drawn at the place of the clip's, correlates best with its frames."""
    if (places := centres(clip)) is None:
        return None
    contrast, side = _contrast(clip).ravel(), clip.shape[1]
    scale = words.side / side
    y, x = ((np.mgrid[: FINE * side, : FINE * side] + 0.5) / FINE - 0.5).astype(np.float32) * scale
    cx, cy = places.T[..., None, None].astype(np.float32) * scale

    def likeness(name: str) -> float:
        around = x - x.mean(), y - y.mean()
        dx, dy = (axis[words.inside(name, *around)].mean() for axis in around)  # its centre of mass
        fine = words.inside(name, x - cx + dx, y - cy + dy)
        drawn = fine.reshape(len(clip), side, FINE, side, FINE).mean(axis=(2, 4))
        return float(np.corrcoef(drawn.ravel(), contrast)[0, 1])

    return max(words.shapes, key=likeness)


def score(
    clips: Sequence[np.ndarray], asked: Sequence[tuple[str, ...]], words: Vocabulary
) -> dict[str, float]:
    """The shares of clips with their prompt's colour in every frame, its outline, and its direction."""
    rows = []
    for clip, (_, colour, shape, direction) in zip(clips, asked, strict=True):
        row = {
            "colour": all(observe(frame[None], words)[0] == colour for frame in clip),
            "outline": outline(clip, words) == shape,
        }
        rows.append(row | ({"direction": observe(clip, words)[1] == direction} if len(clip) > 1 else {}))
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
