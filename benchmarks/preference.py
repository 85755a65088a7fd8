"""Does the preference recipe move a property that no caption names, and keep the prompts?

    python benchmarks/learning.py --data other --alone --seeds 1 --keep DIR     # a model to start from
    python benchmarks/preference.py DIR/today-other-0                           # from pairs, and a reward
    python benchmarks/preference.py DIR/today-other-0 --source reward --side top task.anchor=0.5

The property is the half of the picture in which the shape's mean position lies. The pairs are the teacher's
own clips, one from each half. The time is that of the whole `train` command.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from learning import cineloom
from shapes import OTHER, SAMPLE, Vocabulary, centres, score
from sides import SIDES, is_on

from cineloom import load
from cineloom.utils.media.write import write_video

PLUGIN = Path(__file__).resolve().with_name("sides.py")
SEED_OF_PAIRS = 1000  # the clips that are measured have the seeds from 0


def sampled(run: Path, words: Vocabulary, repeats: int, seed: int = 0) -> np.ndarray:
    """uint8 `[repeats, captions, frames, height, width, 3]`."""
    pipeline, captions = load(run), [caption for caption, *_ in words.captions()]
    return np.stack([pipeline.generate(captions, seed=seed + repeat) for repeat in range(repeats)])


def measure(clips: np.ndarray, words: Vocabulary, side: str) -> dict[str, float]:
    """Shares of the clips, and their spread over seeds: of the pixels, and of the position on each axis."""
    flat, asked = list(clips.reshape(-1, *clips.shape[2:])), words.captions() * len(clips)
    tracks = map(centres, flat)
    places = np.array([[np.nan] * 2 if track is None else track.mean(axis=0) for track in tracks])
    spread = np.sqrt(np.nanvar(places.reshape(*clips.shape[:2], 2), axis=0, ddof=1).mean(axis=0))
    found = {side: np.mean([is_on(side, clip) for clip in flat]), **score(flat, asked, words)}
    found |= {"spread_x": spread[0], "spread_y": spread[1]}
    found["spread_pixels"] = np.sqrt(clips.var(axis=0, ddof=1, dtype=np.float32).mean())
    return {"clips": len(flat)} | {name: round(float(value), 3) for name, value in found.items()}


def write_pairs(folder: Path, clips: np.ndarray, words: Vocabulary, side: str, fps: float) -> Path:
    folder.mkdir(parents=True)
    lines = []
    for (caption, *_), own in zip(words.captions(), clips.swapaxes(0, 1), strict=True):
        halves = ([clip for clip in own if is_on(side, clip) == wanted] for wanted in (True, False))
        for pair in zip(*halves, strict=False):
            names = {key: f"{len(lines)}_{key}.mp4" for key in ("chosen", "rejected")}
            for name, clip in zip(names.values(), pair, strict=True):
                write_video(folder / name, clip, fps)
            lines.append(json.dumps({"caption": caption, **names}) + "\n")
    (folder / "pairs.jsonl").write_text("".join(lines))
    return folder / "pairs.jsonl"


def train(teacher: Path, run: Path, overrides: Sequence[str]) -> dict[str, float]:
    """The minutes, and the last evaluation's diversity."""
    started = time.perf_counter()
    cineloom("train", "--cfg", "preference", f"init_from={teacher}", f"run_dir={run}", *overrides)
    found = {"minutes": (time.perf_counter() - started) / 60}
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        found |= {name: value for name, value in line.items() if name.startswith("val_diversity")}
    return {name: round(value, 3) for name, value in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("teacher", type=Path)
    parser.add_argument(
        "--data", choices=["sample", "other"], default="other", help="what the teacher learnt"
    )
    parser.add_argument("--source", choices=["pairs", "reward"], help="by default both")
    parser.add_argument("--side", choices=list(SIDES), default="left")
    parser.add_argument("--repeats", type=int, default=8, help="clips per caption")
    parser.add_argument("--keep", type=Path, help="a new folder for the pairs and the runs")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists; a resumed run's time would mean nothing")
    words, side, teacher = OTHER if options.data == "other" else SAMPLE, options.side, options.teacher

    def report(name: str, run: Path, **further: float) -> None:
        found = measure(sampled(run, words, options.repeats), words, side)
        print(json.dumps({"model": name} | found | further), flush=True)

    report("teacher", teacher)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        for source in [options.source] if options.source else ["pairs", "reward"]:
            given = [f"imports=[{PLUGIN}]", f"task.reward={{type: on_side, side: {side}}}"]
            if source == "pairs":
                clips = sampled(teacher, words, options.repeats, SEED_OF_PAIRS)
                given = [f"data.path={write_pairs(folder / 'data', clips, words, side, fps=8)}"]
            report(source, folder / source, **train(teacher, folder / source, [*given, *options.overrides]))


if __name__ == "__main__":
    main()
