"""A transformer of over 200M parameters makes three updates with AdamW and EMA, and saves during the last."""

import shutil
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from speed.jobs import write_clips

from .commands import cineloom

RECIPE = """
device: cpu
data:
  dataset: {type: MediaDataset}
  resolution: [64, 64]
  frame_lens: [1, 4]
  sample_fps: [8, 8]
  batch_sizes: {1: 4, 4: 1}
  num_workers: 0
embedder: {type: HashEmbedder}
model: {type: VideoDiT, dim: 896, depth: 11, num_heads: 14, patch_size: [1, 8, 8]}
diffusion: {type: GaussianDiffusion}
ema: {decay: 0.999}
train: {steps: 3, activation_checkpointing: none}
checkpoint: {every: 2, keep: 1}
"""


def table(folder: Path, strategies: Sequence[str], ranks: Sequence[int]) -> Iterator[list[str]]:
    yield ["Strategy", "Ranks", "Parameters", "Measured GB", "Estimate GB", "Error"]
    (folder / "recipe.yaml").write_text(RECIPE)
    clips = write_clips(folder / "clips", 1, (64, 64), 1)
    for strategy, size in product(strategies, ranks):
        command = ["train", "--cfg", folder / "recipe.yaml", f"run_dir={folder}/run", f"data.path={clips}"]
        command += [f"parallel.strategy={strategy}", f"parallel.nproc={size}"]
        plan, measured = cineloom(*command, "--dry-run"), cineloom(*command).peak / 1e9
        shutil.rmtree(folder / "run")
        estimate, parameters = plan.number(r"peak +([\d.]+) GB"), plan.number(r"parameters: (\d+)")
        figures = f"{measured:.2f}", f"{estimate:.2f}", f"{estimate / measured - 1:+.0%}"
        yield [strategy, str(size), f"{parameters / 1e6:.0f}M", *figures]
