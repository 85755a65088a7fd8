"""Evaluation on held-out rows, with fixed noise and the same result on any number of ranks."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from ...utils.config import Config
from ...utils.errors import Unfit, Unreadable
from ...utils.interfaces.data import Bucket, Dataset, row_name
from ...utils.interfaces.training import Task, Training
from ...utils.seeding import derive_seed, seed_globally
from ..data.loader import MicroBatch, Rejection, collate
from ..data.order import SampleOrder, Slots, shuffled_rows
from ..data.rejects import Rejects
from ..precision import autocast
from ..world import World

log = logging.getLogger(__name__)


class Evaluation:
    """Measures `SPLIT_loss`, and whatever the task's own `evaluate` adds."""

    def __init__(self, split: str, dataset: Dataset, rejects: Rejects, cfg: Config, world: World) -> None:
        self._split, self._dataset, self._rejects = split, dataset, rejects
        self._cfg, self._world = cfg, world
        self._plan: list[tuple[Bucket, list[int]]] = []
        for slot, pools in SampleOrder(dataset, Slots(cfg.data), cfg.seed).pools.items():
            size, listed = cfg.data.batch_sizes[str(slot.frames)], sum(len(pool.rows) for pool in pools)
            wanted = listed if cfg.eval.max_samples == "all" else cfg.eval.max_samples
            for pool in pools:
                share = -(-wanted * len(pool.rows) // listed)
                rows = list(itertools.islice(shuffled_rows([pool], cfg.seed), share))
                self._plan += [(pool.bucket, rows[i : i + size]) for i in range(0, len(rows), size)]

    def after_step(self, training: Training) -> None:
        if training.due(self._cfg.eval.every):
            with training.inference_model() as model:
                training.metrics |= self.measure(training.task, model)

    def measure(self, task: Task, model: nn.Module) -> dict[str, float]:
        """A collective. Call it without gradients."""
        world, losses = self._world, []
        with autocast(self._cfg.train.precision, world.device):
            for micro in self._batches():
                weight = float(task.weight(micro.batch)) if hasattr(task, "weight") else len(micro.rows)
                losses.append(
                    (micro.number, weight, task.loss(model, micro.on(world.device)).float().mean().item())
                )
            batches = (micro.on(world.device) for micro in self._batches())
            own: dict[str, Any] = task.evaluate(model, batches, world) if hasattr(task, "evaluate") else {}
        self._rejects.publish()
        losses = sorted(item for found in world.gather(losses) for item in found)
        if not losses:
            log.warning("No %s row fits a bucket, so there is nothing to evaluate", self._split)
            return {}
        loss = sum(weight * value for _, weight, value in losses) / sum(weight for _, weight, _ in losses)
        return {f"{self._split}_{name}": float(value) for name, value in ({"loss": loss} | own).items()}

    def _batches(self) -> Iterator[MicroBatch]:
        """This rank's batches, each with the generators seeded for it. Unusable rows are left out."""
        for number in range(self._world.rank, len(self._plan), self._world.size):
            bucket, rows = self._plan[number]
            seed_globally(derive_seed(self._cfg.seed, "evaluation", number), self._world.device)
            samples = {}
            for row in rows:
                rng = np.random.default_rng(derive_seed(self._cfg.seed, "evaluation", number, row))
                try:
                    samples[row] = self._dataset.load(row, bucket, rng)
                except Unreadable as error:
                    self._rejects.note([Rejection(row_name(self._dataset, row), str(error))])
                except Unfit:
                    continue  # it belongs to other buckets
            if samples:
                yield MicroBatch(
                    number, bucket, list(samples), collate(self._dataset, [*samples.values()]), [], 0
                )
