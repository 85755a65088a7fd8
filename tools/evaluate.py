"""`cineloom evaluate`."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ..engine.checkpoint.stored import Weights
from ..engine.data.rejects import Rejects
from ..engine.data.splits import open_splits
from ..engine.hooks.evaluation import Evaluation
from ..engine.world import World
from ..utils.errors import UserError
from .pipeline import load


def evaluate(run: Path, weights: Weights | None, overrides: Sequence[str]) -> None:
    """Print the metrics of the validation and test rows as JSON. The run folder is left as it is."""
    pipeline = load(run, weights=weights, overrides=overrides)
    cfg, world = pipeline.cfg, World(pipeline.device)
    metrics: dict[str, float] = {}
    with TemporaryDirectory() as scratch, torch.no_grad():
        cfg.run_dir = scratch
        with open_splits(cfg, world, "val", "test") as datasets:
            rejects = Rejects(Path(scratch), cfg.data.max_failure_rate, world)
            for split in [split for split in ("val", "test") if split in datasets]:
                metrics |= Evaluation(split, datasets[split], rejects, cfg, world).measure(
                    pipeline.task, pipeline.model
                )
    if not metrics:
        raise UserError("there are no usable held-out rows; give data.val_path or data.test_path")
    print(json.dumps(metrics))
