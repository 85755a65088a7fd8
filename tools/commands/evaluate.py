"""`cineloom evaluate`."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ...engine.checkpoint.locate import open_stored
from ...engine.checkpoint.stored import Weights
from ...engine.data.rejects import Rejects
from ...engine.data.splits import open_splits
from ...engine.distributed.mesh import Mesh
from ...engine.distributed.world import World
from ...engine.evaluation.held_out import Evaluation
from ...engine.evaluation.scoring import Scoring, build_metrics, measures_training_captions
from ...engine.precision import cuda_kernels
from ...engine.setup.plan import Stage
from ...utils.errors import UserError
from ..pipeline import Pipeline


def evaluate(run: str, weights: Weights | None, overrides: Sequence[str]) -> None:
    """Print the metrics of the validation and test rows as JSON. The run folder is left as it is."""
    pipeline = Pipeline(open_stored(run), weights, overrides, with_twins=True)
    cfg, world = pipeline.cfg, World(pipeline.device)
    stage, step = Stage.of(cfg, Mesh()), pipeline.stored.info["progress"]["step"]
    metrics = build_metrics(stage, pipeline.task)
    results: dict[str, Any] = {}
    details: dict[str, Any] = {}
    with (
        TemporaryDirectory() as scratch,
        torch.no_grad(),
        cuda_kernels(cfg, world.device),
        open_splits(cfg.data, Path(scratch), cfg.seed, world, "val", "test") as datasets,
    ):
        rejects = Rejects(Path(scratch), cfg.data.max_failure_rate, world)
        stand_ins = {"val": datasets["train"]} if measures_training_captions(stage) else {}
        for split in [split for split in ("val", "test") if split in datasets or split in stand_ins]:
            held_out = datasets.get(split)
            scoring = Scoring(metrics, held_out, stage, world, stand_ins.get(split)) if metrics else None
            evaluation = Evaluation(split, held_out, rejects, stage, world, scoring)
            if kept := pipeline.stored.state.get("hook evaluation"):  # it may spare sampling the teacher
                evaluation.load_state_dict(kept)
            results |= evaluation.measure(pipeline.task, pipeline.model, step)
            details |= {name: score.record() for name, score in evaluation.scores.items()}
    if not results:
        raise UserError("there are no usable held-out rows; give data.val_path or data.test_path")
    print(json.dumps(results | ({"details": details} if details else {})))
