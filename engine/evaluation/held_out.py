"""Evaluation on held-out rows, with fixed noise and the same result on any number of ranks."""

import itertools
import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from ...utils.config.schema import Data
from ...utils.interfaces.base import implements
from ...utils.interfaces.data import Bucket, Dataset, all_buckets
from ...utils.interfaces.training import Hook, Task, Training
from ...utils.seeding import derive_seed, seed_globally
from ..data.loader import MicroBatch, Rejection, usable_samples
from ..data.order import SampleOrder, shuffled_rows
from ..data.rejects import Rejects
from ..distributed.world import World
from ..loop.loss import Loss
from ..precision import autocast, reporting_overflow
from ..run_folder import SCORES, append_json_lines, keep_json_lines
from ..setup.plan import Stage
from .scores import Score
from .scoring import Scoring

log = logging.getLogger(__name__)


def bucket_names(data: Data) -> dict[Bucket, str]:
    """The buckets that have a loss of their own. A lone one has `loss`."""
    buckets = all_buckets(data)
    return {b: f"{b.frames}f_{b.fps:g}fps_{b.width}x{b.height}" for b in buckets if len(buckets) > 1}


class Evaluation(Hook):
    """Measures `SPLIT_loss` and its parts, the `scoring`, and whatever the task's own `evaluate` adds.

    Without a `dataset`, there is only the scoring.
    """

    def __init__(
        self,
        split: str,
        dataset: Dataset | None,
        rejects: Rejects,
        stage: Stage,
        world: World,
        scoring: Scoring | None,
    ) -> None:
        self.scores: dict[str, Score] = {}  # of the last measurement
        self._scoring = scoring
        self._split, self._dataset, self._rejects = split, dataset, rejects
        self._stage, self._world = stage, world
        self._plan: list[tuple[Bucket, list[int]]] = []
        if dataset is None:
            return
        sizes = dict(zip(stage.slots.buckets, stage.slots.batch_sizes, strict=True))
        for slot, pools in SampleOrder(dataset, stage.slots, stage.seed).pools.items():
            size, listed = sizes[slot], sum(len(pool.rows) for pool in pools)
            wanted = listed if stage.eval.max_samples == "all" else stage.eval.max_samples
            for pool in pools:
                share = -(-wanted * len(pool.rows) // listed)
                rows = list(itertools.islice(shuffled_rows([pool], stage.seed), share))
                self._plan += [(pool.bucket, rows[i : i + size]) for i in range(0, len(rows), size)]

    def before_train(self, training: Training) -> None:
        if training.world.is_main:
            keep_json_lines(training.run_dir / SCORES, lambda line: line["step"] <= training.step)

    def after_step(self, training: Training) -> None:
        if not training.due(self._stage.eval.every):
            return
        with training.inference_task() as model:
            training.metrics |= self.measure(training.task, model, training.step)
        if self.scores and training.world.is_main:
            lines = ({"step": training.step, "name": n} | score.record() for n, score in self.scores.items())
            append_json_lines(training.run_dir / SCORES, lines)

    def state_dict(self) -> dict[str, Any]:
        return {"teacher": self._scoring.teacher if self._scoring else {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._scoring:
            self._scoring.teacher = state["teacher"]

    def measure(self, task: Task, model: nn.Module, step: int) -> dict[str, float]:
        """A collective. Call it without gradients."""
        results = {} if self._dataset is None else self._held_out_results(task, model, step)
        if self._scoring is not None:
            self.scores = {f"{self._split}_{n}": s for n, s in self._scoring.measure(task, model).items()}
            task.release()
        return results | {name: score.value for name, score in self.scores.items()}

    def _held_out_results(self, task: Task, model: nn.Module, step: int) -> dict[str, float]:
        world = self._world
        with autocast(self._stage.train.precision, world.device):
            mine = [self._losses(task, model, micro, step) for micro in self._batches()]
            batches = (micro.on(world.device) for micro in self._batches())
            with reporting_overflow("The task's scores", self._stage.train.precision, world) as spoiled:
                own = dict(task.evaluate(model, batches, world))
        own = dict.fromkeys(own, math.nan) if spoiled else own
        self._rejects.publish()
        losses = sorted(item for found in world.gather(mine) for item in found)
        if not losses:
            log.warning("No %s row fits a bucket, so there is no held-out loss", self._split)
            return {}
        means = {}
        for name in dict.fromkeys(name for _, _, values in losses for name in values):
            terms = [(weight, values[name]) for _, weight, values in losses if name in values]
            means[name] = sum(weight * value for weight, value in terms) / sum(weight for weight, _ in terms)
        return {f"{self._split}_{name}": float(value) for name, value in (means | own).items()}

    def _losses(
        self, task: Task, model: nn.Module, micro: MicroBatch, step: int
    ) -> tuple[int, float, dict[str, float]]:
        """The batch's number, its weight, and its losses under each name that they count towards."""
        batch = micro.on(self._world.device)
        losses = Loss(task)(model, batch, step)
        losses |= {f"loss_{name}": loss for name, loss in task.loss_parts(model, batch).items()}
        if name := bucket_names(self._stage.data).get(micro.bucket):
            losses[f"loss_{name}"] = losses["loss"]
        weight = float(task.weight(micro.batch)) if implements(task.weight) else len(micro.rows)
        return micro.number, weight, {name: loss.float().mean().item() for name, loss in losses.items()}

    def _batches(self) -> Iterator[MicroBatch]:
        """This rank's batches, each with the generators seeded for it. Unusable rows are left out."""
        assert self._dataset is not None
        for number in range(self._world.rank, len(self._plan), self._world.size):
            bucket, rows = self._plan[number]
            seed_globally(derive_seed(self._stage.seed, "evaluation", number), self._world.device)
            rejected: list[Rejection] = []
            seed = partial(derive_seed, self._stage.seed, "evaluation", number)
            samples = dict(usable_samples(self._dataset, rows, bucket, seed, rejected))
            self._rejects.note(rejected)
            if samples:
                yield MicroBatch(number, bucket, list(samples), self._dataset.collate([*samples.values()]))
