"""Peak memory per rank under DDP and FSDP, beside the estimate of `--dry-run`.

    python benchmarks/memory.py

It trains a transformer of over 200M parameters on the CPU for three updates, with AdamW and EMA. A
checkpoint is written during the last. The peak is the kernel's high-water mark of each rank's
resident memory. Four DDP ranks need about 20 GB.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from cineloom.utils.media.write import write_video

RECIPE = """
imports: [peak.py]
hooks: [{type: Peak}]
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
train: {steps: 3}
checkpoint: {every: 2, keep: 1}
"""

HOOK = """
import re
from pathlib import Path
from cineloom import HOOK

@HOOK.register_class()
class Peak:
    def after_train(self, training):
        kilobytes = int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
        peaks = training.world.gather(kilobytes * 1024)
        if training.world.is_main:
            print("measured", max(peaks), flush=True)
"""


def train(*arguments: object) -> str:
    command = [sys.executable, "-m", "cineloom", "train", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def number(pattern: str, text: str) -> float:
    return float(re.findall(pattern, text)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--strategies", nargs="+", default=["ddp", "fsdp"])
    options = parser.parse_args()

    print("| Strategy | Ranks | Parameters | Measured GB | Estimate GB | Error |\n|---|---|---|---|---|---|")
    for strategy in options.strategies:
        for ranks in options.ranks:
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                (folder / "recipe.yaml").write_text(RECIPE)
                (folder / "peak.py").write_text(HOOK)
                write_video(
                    folder / "noise.mp4",
                    np.random.default_rng(0).integers(0, 256, (8, 64, 64, 3), np.uint8),
                    8,
                )
                arguments = [
                    "--cfg",
                    folder / "recipe.yaml",
                    f"run_dir={folder / 'run'}",
                    f"data.path={folder / 'noise.mp4'}",
                ]
                arguments += [f"parallel.strategy={strategy}", f"parallel.nproc={ranks}"]
                plan = train(*arguments, "--dry-run")
                measured = number(r"measured (\d+)", train(*arguments)) / 1e9
            estimate, parameters = number(r"peak +([\d.]+) GB", plan), number(r"parameters: (\d+)", plan)
            row = (
                f"{parameters / 1e6:.0f}M | {measured:.2f} | {estimate:.2f} | {estimate / measured - 1:+.0%}"
            )
            print(f"| {strategy} | {ranks} | {row} |", flush=True)


if __name__ == "__main__":
    main()
