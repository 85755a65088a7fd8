"""What each `train.frozen_dtype` costs in held-out loss.

`t2v` of version 0.1.0 learns moving shapes. A LoRA then adapts it to pans over textures, once for each type.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from speed.jobs import write_clips

from .commands import cineloom

KINDS = ("fp32", "bf16", "int8", "fp8", "nf4")
QUIET = ["--cfg", "t2v", "recipes=first_release", "ema.warmup=false"]
QUIET += ["device=cpu", "preview.every=0", "log.report=false"]
STEPS = 300


def table(folder: Path, base: Path | None) -> Iterator[list[str]]:
    yield ["Base", "Held-out loss after 1 update", f"After {STEPS}", "Against fp32"]
    if base is None:
        cineloom("train", *QUIET, f"run_dir={(base := folder / 'base')}")
    clips, losses = write_clips(folder / "clips", 160, (96, 96), 1.2), {}
    for kind in KINDS:
        adapt = [*QUIET, f"run_dir={folder / kind}", f"init_from={base}", f"train.frozen_dtype={kind}"]
        adapt += [f"data={{path: {clips}, val_fraction: 0.2}}", "lora.rank=8", "ema.decay=0"]
        for steps in (1, STEPS):
            cineloom("train", *adapt, f"train.steps={steps}", f"eval.every={STEPS}")
        lines = map(json.loads, (folder / kind / "metrics.jsonl").read_text().splitlines())
        first, losses[kind] = (line["val_loss"] for line in lines if "val_loss" in line)
        yield [kind, f"{first:.4f}", f"{losses[kind]:.4f}", f"{losses[kind] / losses['fp32'] - 1:+.2%}"]
