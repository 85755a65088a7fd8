"""Does a recipe learn real footage? A classifier names the action in its clips, and each gets its nearest.

    python benchmarks/actions.py FOLDER --keep DIR      # DIR/samples.png shows the clips; look at them

FOLDER is as for `real_clips.py`, and each caption is an action. The model and the classifier see the same
two thirds of it. A distance is the root mean square difference of pixels from 0 to 255, to the nearest
stretch of any training clip. It exits 1 if the classifier names under 80% of the sampled clips' actions.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from learning import cineloom
from PIL import Image
from real_clips import split, write_listings
from torch import Tensor

from cineloom import load, read_clip
from cineloom.modules.pixels import to_frames, to_pixels
from cineloom.utils.media.read import probe
from cineloom.utils.media.types import MediaFile

GOOD, CELLS, SHOWN = 0.8, 8, 4


def stretches(rows: Sequence[tuple[Path, str]], frames: int, fps: float) -> tuple[Tensor, list[str]]:
    """uint8 `[stretches, frames, height, width, 3]`, one from each frame of each file, and their captions."""
    clips, captions = [], []
    for path, caption in rows:
        info = probe(MediaFile(str(path)))
        whole = read_clip(path, info.windows(1, info.fps), info.fps)
        offsets = (np.arange(frames) * info.fps / fps).astype(int)
        starts = range(len(whole) - offsets[-1])
        clips += [whole[start + offsets] for start in starts]
        captions += [caption] * len(starts)
    return torch.from_numpy(np.array(clips)), captions


def movement(clips: Tensor) -> Tensor:
    """How much each cell of the picture changes within a clip, whatever the clothes and the ground."""
    change = torch.stack([clip.float().std(dim=0).mean(dim=-1) for clip in clips])
    cells = F.adaptive_avg_pool2d(change[:, None], CELLS)[:, 0]
    left, right = cells[..., : CELLS // 2], cells[..., CELLS // 2 :].flip(-1)
    sides = torch.stack([left.maximum(right), left.minimum(right)], dim=1)  # alike in a mirror
    return F.normalize(sides.flatten(1).sqrt(), dim=1)


class Classifier:
    """Logistic regression on `movement`."""

    def __init__(self, clips: Tensor, captions: Sequence[str]) -> None:
        self.actions = sorted(set(captions))
        features, wanted = movement(clips), torch.tensor(list(map(self.actions.index, captions)))
        self.layer = torch.nn.Linear(features.shape[1], len(self.actions))
        optimizer = torch.optim.LBFGS(self.layer.parameters(), max_iter=300, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            value = F.cross_entropy(self.layer(features), wanted) + 1e-4 * self.layer.weight.square().sum()
            value.backward()
            return value

        optimizer.step(loss)

    def accuracy(self, clips: Tensor, captions: Sequence[str]) -> float:
        named = [self.actions[number] for number in self.layer(movement(clips)).argmax(dim=1)]
        return float(np.mean([name == caption for name, caption in zip(named, captions, strict=True)]))


def nearest(clips: Tensor, training: Tensor) -> tuple[Tensor, Tensor]:
    """Each clip's distance to the training stretches, and the place of the nearest."""
    flat = clips.flatten(1).float() - 128
    table = torch.cat([torch.cdist(flat, part.flatten(1).float() - 128) for part in training.split(256)], 1)
    return (table / flat.shape[1] ** 0.5).min(dim=1)


@torch.no_grad()
def reconstructed(auto_encoder: torch.nn.Module, clips: Tensor) -> Tensor:
    return to_frames(auto_encoder.decode(auto_encoder.sample_latents(auto_encoder.encode(to_pixels(clips)))))


def report(run: Path, splits: dict[str, list[tuple[Path, str]]], repeats: int, sheet: Path) -> float:
    pipeline, actions = load(run), sorted({caption for _, caption in splits["train"]})
    samples = torch.from_numpy(np.asarray(pipeline.generate(actions * repeats, seed=0)))
    frames, fps = samples.shape[1], pipeline.cfg.data.sample_fps[-1]
    (training, known), held_out = (stretches(splits[name], frames, fps) for name in ("train", "val"))
    classifier, some = Classifier(training, known), slice(None, None, 16)
    groups = {
        "held out": held_out,
        "training, reconstructed": (reconstructed(pipeline.task.auto_encoder, training[some]), known[some]),
        "sampled": (samples, actions * repeats),
    }
    named = {name: classifier.accuracy(*group) for name, group in groups.items()}
    for name, (clips, _) in groups.items():
        distances, _ = nearest(clips, training)
        row = {"clips": name, "count": len(clips), "named": round(named[name], 3)}
        row |= {"median_distance": round(distances.median().item(), 1)}
        print(json.dumps(row | {"least_distance": round(distances.min().item(), 1)}), flush=True)

    shown = samples[: SHOWN * len(actions)]
    beside = torch.cat([shown, training[nearest(shown, training)[1]]], dim=1)
    Image.fromarray(np.vstack([np.hstack(clip) for clip in beside.numpy()])).save(sheet)
    return named["sampled"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for the run, which is trained only if it is new")
    parser.add_argument("--repeats", type=int, default=50, help="clips per caption")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    splits = split(options.folder.absolute())
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        work = options.keep or Path(scratch)
        if not (run := work / "run").exists():
            started, data = time.perf_counter(), write_listings(splits, work)
            cineloom("train", "--cfg", "t2v_64", f"run_dir={run}", *data, *options.overrides)
            print(f"Trained in {(time.perf_counter() - started) / 60:.1f} minutes")
        return int(report(run, splits, options.repeats, work / "samples.png") < GOOD)


if __name__ == "__main__":
    sys.exit(main())
