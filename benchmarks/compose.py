"""Does the compose recipe follow its conditions? Trains it, and reads the sampled clips' pixels.

    python benchmarks/compose.py                 # the time is that of the whole `train` command
    python benchmarks/compose.py --run RUN       # scores a run that is there

Every given clip is new. "Known" ones have the sample set's outlines, and "unseen" ones a diamond, a cross or
a hexagon, which training never showed and the prompt does not name.
"""

import argparse
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from learning import cineloom
from PIL import Image
from shapes import SAMPLE, centres, observe, score

from cineloom import load
from cineloom.modules.datasets.synthetic import moving_shapes as shapes

FRAMES, SIDE = 8, 32
NEAR = 2.0  # pixels between two centres that count as one place. A shape is 11 wide, and travels 13

Outline = Callable[[np.ndarray, np.ndarray], np.ndarray]  # how far a point lies outside
KNOWN: dict[str, Outline] = {
    name: lambda x, y, name=name: shapes.distance_outside(name, x, y) for name in shapes.SHAPES
}
UNSEEN: dict[str, Outline] = {
    "diamond": lambda x, y: (abs(x) + abs(y) - 12) / 2**0.5,
    "cross": lambda x, y: np.maximum(np.maximum(abs(x), abs(y)) - 11, np.minimum(abs(x), abs(y)) - 5),
    "hexagon": lambda x, y: np.maximum(abs(y), abs(x) * 0.866 + abs(y) / 2) - 9.5,
}


class Case(NamedTuple):
    clip: np.ndarray
    prompt: str
    colour: str
    direction: str


def cases(outlines: dict[str, Outline], repeats: int) -> Iterator[Case]:
    rng = random.Random(12345)
    for colour, name, direction, _ in itertools.product(
        shapes.COLOURS, outlines, shapes.DIRECTIONS, range(repeats)
    ):
        frames = shapes.draw_clip(shapes.COLOURS[colour], outlines[name], shapes.DIRECTIONS[direction], rng)
        small = [Image.fromarray(frame).resize((SIDE, SIDE), Image.Resampling.BILINEAR) for frame in frames]
        word = name if name in KNOWN else rng.choice(shapes.SHAPES)
        yield Case(
            np.stack(small[1 : 1 + FRAMES]), f"a {colour} {word} moving {direction}", colour, direction
        )


def distances(made: np.ndarray, case: Case) -> np.ndarray:
    """Between the shapes' centres, in each frame."""
    found = centres(made)
    return np.full(FRAMES, np.inf) if found is None else np.linalg.norm(found - centres(case.clip), axis=1)


def starts_and_obeys(made: np.ndarray, case: Case) -> bool:
    return distances(made, case)[0] < NEAR and observe(made, SAMPLE) == (case.colour, case.direction)


def follows_path(made: np.ndarray, case: Case) -> bool:
    return bool(distances(made, case).mean() < NEAR) and observe(made, SAMPLE)[1] == case.direction


TRIALS: dict[str, tuple[Callable[[Case], tuple[str, dict[str, Any]]], Callable[[np.ndarray, Case], bool]]] = {
    "First frame and text: starts there, in that colour, and moves as told": (
        lambda case: (case.prompt, {"first_frame": case.clip[0]}),
        starts_and_obeys,
    ),
    "Text alone, by the same measure": (lambda case: (case.prompt, {}), starts_and_obeys),
    "Edges alone: follows the path": (lambda case: ("", {"edges": case.clip}), follows_path),
    "Motion alone: follows the path": (lambda case: ("", {"motion": case.clip}), follows_path),
    "Three frames and text: continues the path": (
        lambda case: (case.prompt, {"masked_video": case.clip[:3]}),
        follows_path,
    ),
    "Three frames alone: continues the path": (
        lambda case: ("", {"masked_video": case.clip[:3]}),
        follows_path,
    ),
}


def report(run: Path, repeats: int) -> None:
    pipeline = load(run)
    groups = [list(cases(outlines, repeats)) for outlines in (KNOWN, UNSEEN)]
    print(f"| {len(groups[0])} clips each | Known | Unseen |\n|---|---|---|")
    for title, (ask, passes) in TRIALS.items():
        shares = []
        for group in groups:
            asked = [(case, *ask(case)) for case in group]
            made = (
                pipeline.generate(text, seed=n, conditions=given)[0]
                for n, (_, text, given) in enumerate(asked)
            )
            shares.append(f"{np.mean(list(map(passes, made, group))):.1%}")
        print(f"| {title} | {' | '.join(shares)} |", flush=True)
    asked = SAMPLE.captions() * 2 * repeats
    alone = score(pipeline.generate([text for text, *_ in asked]), asked, SAMPLE)
    print(f"\nText alone, {len(asked)} clips: " + ", ".join(f"{k} {v:.1%}" for k, v in alone.items()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--run", type=Path, help="a run folder, which is trained only if it is not there")
    parser.add_argument("--repeats", type=int, default=2, help="clips for each colour, outline and direction")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = options.run or Path(scratch, "run")
        if not run.exists():
            started = time.perf_counter()
            cineloom("train", "--cfg", "compose", f"run_dir={run}", *options.overrides)
            print(f"Trained in {(time.perf_counter() - started) / 60:.1f} minutes\n")
        report(run, options.repeats)


if __name__ == "__main__":
    main()
