"""`eval.metrics`: measures of the clips that the model makes for held-out captions."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...utils.arguments import named_parameters
from ...utils.config.specs import build
from ...utils.errors import UserError, suggest
from ...utils.interfaces.base import implements
from ...utils.interfaces.data import Bucket, Dataset, Pool, pools_of, slot_buckets
from ...utils.interfaces.metrics import Metric
from ...utils.interfaces.training import Task
from ...utils.seeding import derive_seed, seed_globally
from ..data.loader import usable_samples
from ..data.order import by_length, shuffled_rows
from ..distributed.world import World
from ..precision import autocast, reporting_overflow
from ..setup.plan import Stage

log = logging.getLogger(__name__)

INPUTS = ("real", "generated", "reconstructed", "captions")
PIXELS_PER_BATCH = 2**18  # small clips are made many at a time, and large ones alone


class Score(NamedTuple):
    """A result, with all that decides whether it compares with another."""

    value: float
    extractor: str
    samples: int
    clips: str
    preprocessing: str


def build_metrics(stage: Stage, task: Task) -> dict[str, Metric]:
    """Each metric under the name that it is logged by."""
    cfg = stage.recipe
    if cfg.eval.metrics and not implements(task.clips_to_score):
        raise UserError(f"eval.metrics: the task '{cfg.task.type}' makes no clips to measure")
    metrics: dict[str, Any] = {}
    for index, spec in enumerate(cfg.eval.metrics):
        seed_globally(derive_seed(cfg.seed, "build", "metric", spec.name))
        metric, path = build("eval.metrics", spec), f"eval.metrics[{index}]"
        if not hasattr(metric, "measure"):
            raise UserError(f"{path}: {spec.type} needs measure(...), naming some of {', '.join(INPUTS)}")
        if unknown := [name for name in _inputs(metric) if name not in INPUTS]:
            raise UserError(
                f"{path}: {spec.type}.measure takes '{unknown[0]}'. {suggest(unknown[0], INPUTS)}"
            )
        if metric.min_frames > max(cfg.data.frame_lens):
            raise UserError(
                f"{path}: {spec.type} needs clips of {metric.min_frames} frames, and data.frame_lens has none"
            )
        if "reconstructed" in _inputs(metric) and cfg.auto_encoder is None:
            raise UserError(f"{path}: {spec.type} measures an autoencoder, and this model trains on pixels")
        name = metric.label or spec.name if spec.name == spec.type else spec.name
        if name in (*metrics, "loss"):
            raise UserError(f"{path}: val_{name} is taken; give this one another name")
        if "fvd" in name.lower() and spec.type == "frechet" and not spec.i3d:
            raise UserError(f"{path}.name: without the I3D weights (i3d) this is not FVD")
        metrics[name] = metric.eval().requires_grad_(False) if isinstance(metric, nn.Module) else metric
    return metrics


def _inputs(metric: Metric) -> list[str]:
    return list(named_parameters(type(metric).measure))[1:]


class Scoring:
    """Uses the longest slot, at one length. Each batch has fixed rows and seeds, whichever rank gets it."""

    def __init__(self, metrics: Mapping[str, Metric], dataset: Dataset, stage: Stage, world: World) -> None:
        self._metrics, self._dataset, self._stage, self._world = metrics, dataset, stage, world
        self._slot = max(slot_buckets(stage.data), key=lambda bucket: bucket.frames)
        self._pools = pools_of(dataset, self._slot)
        self._plan: list[tuple[Bucket, list[int]]] | None = None

    def measure(self, task: Task, model: nn.Module) -> dict[str, Score]:
        """A collective. Call it without gradients."""
        if self._plan is None:
            self._plan = self._world.on_main(self._make_plan)
        networks = nn.ModuleList(m for m in self._metrics.values() if isinstance(m, nn.Module))
        networks.to(self._world.device)
        numbers = range(self._world.rank, len(self._plan), self._world.size)
        with reporting_overflow("eval.metrics", self._stage.train.precision, self._world) as spoiled:
            mine = {number: self._rows(task, model, *self._plan[number]) for number in numbers}
        networks.cpu()
        everyone = {number: rows for found in self._world.gather(mine) for number, rows in found.items()}
        scores = self._world.on_main(lambda: self._summarise([everyone[n] for n in sorted(everyone)]))
        return {name: s._replace(value=math.nan) for name, s in scores.items()} if spoiled else scores

    def _make_plan(self) -> list[tuple[Bucket, list[int]]]:
        """For the longest length that has a usable row, among those that the metrics can take."""
        least = max((metric.min_frames for metric in self._metrics.values()), default=1)
        plans = (self._plan_for(pools) for frames, pools in by_length(self._pools).items() if frames >= least)
        return next(filter(None, plans), [])

    def _plan_for(self, pools: list[Pool]) -> list[tuple[Bucket, list[int]]]:
        """Rows that cannot be used are passed over here. The held-out loss names the unreadable ones."""
        most = None if self._stage.eval.metric_samples == "all" else self._stage.eval.metric_samples
        rounds = itertools.zip_longest(*map(self._usable, pools))
        by_bucket: dict[Bucket, list[int]] = {}
        for bucket, row in itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), most):
            by_bucket.setdefault(bucket, []).append(row)
        plan = []
        for bucket, rows in by_bucket.items():
            size = max(1, PIXELS_PER_BATCH // (bucket.frames * bucket.width * bucket.height))
            plan += [(bucket, rows[start : start + size]) for start in range(0, len(rows), size)]
        return plan

    def _usable(self, pool: Pool) -> Iterator[tuple[Bucket, int]]:
        rows = shuffled_rows([pool], self._stage.seed)
        return ((pool.bucket, row) for row, _ in self._loaded(rows, pool.bucket))

    def _loaded(self, rows: Iterable[int], bucket: Bucket) -> Iterator[tuple[int, Any]]:
        def seed(row: int) -> int:
            seed_globally(own := derive_seed(self._stage.seed, "scoring", row), self._world.device)
            return own

        return usable_samples(self._dataset, rows, bucket, seed, [])

    def _rows(self, task: Task, model: nn.Module, bucket: Bucket, rows: list[int]) -> dict[str, Tensor]:
        samples = dict(self._loaded(rows, bucket))  # a file may have gone since the plan was made
        if not (rows := list(samples)):
            return {}
        batch = self._dataset.collate(list(samples.values()))
        seeds = [derive_seed(self._stage.seed, "scoring noise", row) for row in rows]
        wanted = {name for metric in self._metrics.values() for name in _inputs(metric)}
        with autocast(self._stage.train.precision, self._world.device):
            inputs = task.clips_to_score(model, batch, bucket, seeds, wanted)
        found = {}
        for name, metric in self._metrics.items():
            result = torch.as_tensor(metric.measure(**{key: inputs[key] for key in _inputs(metric)}))
            if result.shape[:1] != (len(rows),):
                shape = list(result.shape)
                raise UserError(
                    f"eval.metrics: {name} should give a row for each of {len(rows)} clips, not {shape}"
                )
            found[name] = result.cpu()
        return found

    def _summarise(self, batches: list[dict[str, Tensor]]) -> dict[str, Score]:
        scores, batches = {}, list(filter(None, batches))
        clips = "; ".join(dict.fromkeys(str(bucket) for bucket, _ in self._plan or ()))
        for name, metric in self._metrics.items():
            if (count := sum(len(batch[name]) for batch in batches)) < metric.min_samples:
                log.warning("%s is not measured: only %d held-out rows fit %s", name, count, self._slot)
                continue
            rows = torch.cat([batch[name] for batch in batches])
            value = float(metric.summarise(rows))
            scores[name] = Score(value, str(metric.extractor), count, clips, str(metric.preprocessing))
        return scores
