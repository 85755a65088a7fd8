"""Do the held-out loss and the Frechet distance improve on real clips? Does blur make the distance worse?

    python benchmarks/real_clips.py FOLDER

FOLDER has clips and a `metadata.jsonl` with `file_name` and `text`. A third of each caption's clips are held
out. Where a row names its mirror image in `mirror_of`, the two stay in one split.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from learning import FIRST_RELEASE, cineloom
from PIL import Image, ImageFilter

from cineloom import METRIC, read_clip
from cineloom.modules.metrics.frechet import frechet_distance
from cineloom.modules.pixels import to_pixels

SETTINGS = ["train.steps=1200", "eval.every=300", "preview.every=300", "eval.metrics=[frechet, motion, psnr]"]
SETTINGS += ["auto_encoder.fit_steps=1000", "task.guide_scale=3"]
BLUR_RADII = (0, 0.5, 1, 2)


def split(folder: Path) -> dict[str, list[tuple[Path, str]]]:
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    splits: dict[str, list[tuple[Path, str]]] = {"train": [], "val": []}
    pairs: dict[str, list[str]] = {}
    for row in rows:
        pair, seen = (
            min(row["file_name"], row.get("mirror_of", row["file_name"])),
            pairs.setdefault(row["text"], []),
        )
        seen += [pair] * (pair not in seen)
        splits["val" if seen.index(pair) % 3 == 2 else "train"].append(
            (folder / row["file_name"], row["text"])
        )
    return splits


def write_listings(splits: dict[str, list[tuple[Path, str]]], folder: Path) -> list[str]:
    """Gives the overrides that name them."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        (folder / f"{name}.txt").write_text("".join(f"{path}|||{text}\n" for path, text in rows))
    return [f"data.path={folder / 'train.txt'}", f"data.val_path={folder / 'val.txt'}"]


@torch.no_grad()
def blur_distances(splits: dict[str, list[tuple[Path, str]]]) -> list[float]:
    """From the held-out clips to as many training clips, ever more blurred."""
    metric = METRIC.build({"type": "frechet"})

    def features(rows: list[tuple[Path, str]], radius: float) -> torch.Tensor:
        clips = [read_clip(path, 8, 8, size=(32, 32)) for path, _ in rows]
        blur = ImageFilter.GaussianBlur(radius)
        blurred = np.array([[Image.fromarray(frame).filter(blur) for frame in clip] for clip in clips])
        return metric.features(to_pixels(torch.from_numpy(blurred)))

    real = features(splits["val"], 0)
    return [frechet_distance(real, features(splits["train"][::2], radius)) for radius in BLUR_RADII]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for the run")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    splits = split(options.folder.absolute())
    with tempfile.TemporaryDirectory() as scratch:
        work = options.keep or Path(scratch)
        common = ["train", "--cfg", "t2v", f"run_dir={work / 'run'}", *FIRST_RELEASE, *SETTINGS]
        common += [*write_listings(splits, work), *options.overrides]
        cineloom(*common, "train.steps=1")  # a run's last step is evaluated, which gives the starting point
        cineloom(*common)
        lines = [json.loads(line) for line in (work / "run/metrics.jsonl").read_text().splitlines()]
    names = ["step", "val_loss", "val_frechet", "val_motion", "val_psnr"]
    print(f"{len(splits['train'])} training clips, {len(splits['val'])} held out\n")
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")
    for line in filter(lambda line: "val_loss" in line, lines):
        print(f"| {' | '.join(f'{line[name]:.4g}' for name in names)} |")
    pairs = zip(BLUR_RADII, blur_distances(splits), strict=True)
    print("\nBy blur radius in pixels: " + ", ".join(f"{radius}: {value:.4g}" for radius, value in pairs))


if __name__ == "__main__":
    main()
