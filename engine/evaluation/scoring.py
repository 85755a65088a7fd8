"""`eval.metrics`: measures of the clips that the model, and its teacher, make for held-out captions."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...utils.arguments import named_parameters
from ...utils.config.merge import plain
from ...utils.config.specs import build
from ...utils.errors import UserError, suggest
from ...utils.interfaces.base import declared, implements
from ...utils.interfaces.data import Dataset
from ...utils.interfaces.metrics import Metric
from ...utils.interfaces.training import Task
from ...utils.registry import METRIC
from ...utils.seeding import derive_seed, seed_globally
from ..distributed.world import World
from ..precision import autocast, reporting_overflow
from ..setup.plan import Stage
from .rows import Batch, ScoredRows, longest_slot
from .scores import OF_TEACHER, Score, beside_teacher

log = logging.getLogger(__name__)

SAMPLED = frozenset({"generated", "resampled"})
INPUTS = ("real", "generated", "resampled", "reconstructed", "captions")


def build_metrics(stage: Stage, task: Task) -> dict[str, Metric]:
    """Each metric under the name that it is logged by."""
    cfg = stage.recipe
    if cfg.eval.metrics and not implements(task.clips_to_score):
        raise UserError(f"eval.metrics: the task '{cfg.task.type}' makes no clips to measure")
    metrics: dict[str, Any] = {}
    has_teacher = implements(task.generate_as_teacher)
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
            if metric.shows_collapse and has_teacher:  # one recipe serves the models of clips and of pictures
                log.info(
                    "%s is not measured, since it needs clips of %d frames", spec.name, metric.min_frames
                )
                continue
            raise UserError(
                f"{path}: {spec.type} needs clips of {metric.min_frames} frames, and data.frame_lens has none"
            )
        if "reconstructed" in _inputs(metric) and cfg.auto_encoder is None:
            raise UserError(f"{path}: {spec.type} measures an autoencoder, and this model trains on pixels")
        name = metric.label or spec.name if spec.name == spec.type else spec.name
        if name in (*metrics, "loss") or (has_teacher and name.endswith(OF_TEACHER)):
            raise UserError(f"{path}: val_{name} is taken; give this one another name")
        if "fvd" in name.lower() and spec.type == "frechet" and not spec.i3d:
            raise UserError(f"{path}.name: without the I3D weights (i3d) this is not FVD")
        metrics[name] = metric.eval().requires_grad_(False) if isinstance(metric, nn.Module) else metric
    return metrics


def _inputs(metric: Metric) -> list[str]:
    return list(named_parameters(type(metric).measure))[1:]


def _samples(metric: Metric) -> bool:
    return not SAMPLED.isdisjoint(_inputs(metric))


def measures_training_captions(stage: Stage) -> bool:
    """Whether one of `eval.metrics` does without held-out rows."""
    return any(declared(METRIC.target(spec), Metric, "shows_collapse") for spec in stage.recipe.eval.metrics)


class _Plan(NamedTuple):
    batches: list[Batch]
    on_training_rows: bool


class Scoring:
    """Each batch has fixed rows and seeds, whichever rank gets it. The teacher is measured once."""

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        dataset: Dataset | None,
        stage: Stage,
        world: World,
        training: Dataset | None = None,
    ) -> None:
        """If `dataset` has no usable row, the metrics that show a collapse take those of `training`."""
        self.teacher: dict[str, Any] = {}  # its scores and what they depend on, as a checkpoint keeps them
        self._metrics, self._stage, self._world = metrics, stage, world
        self._held_out, self._training = (
            None if each is None else ScoredRows(each, stage, world.device) for each in (dataset, training)
        )
        self._plan: _Plan | None = None

    def measure(self, task: Task, model: nn.Module) -> dict[str, Score]:
        """A collective. Call it without gradients."""
        has_teacher = implements(task.generate_as_teacher)
        if self._plan is None:
            self._plan = self._world.on_main(lambda: self._make_plan(has_teacher))
        plan = self._plan
        metrics = self._usable(plan.on_training_rows)
        scores = self._scores(task, model, plan, metrics, "generated")
        if not has_teacher:
            return scores
        compared = {name: metrics[name] for name in scores if _samples(metrics[name])}
        scores = beside_teacher(scores, self._teachers_scores(task, model, plan, compared), metrics)
        for score in scores.values():
            if score.warning:
                log.warning("%s", score.warning)
        return scores

    def _usable(self, on_training_rows: bool) -> dict[str, Metric]:
        return {name: m for name, m in self._metrics.items() if m.shows_collapse or not on_training_rows}

    def _make_plan(self, has_teacher: bool) -> _Plan:
        for on_training_rows, rows in ((False, self._held_out), (True, self._training)):
            if rows is None or not (metrics := self._usable(on_training_rows)):
                continue
            # On one or two clips, chance alone would often raise the alarm.
            may_repeat = has_teacher and all(metric.shows_collapse for metric in metrics.values())
            least = max(metric.min_frames for metric in metrics.values())
            if batches := rows.plan(least, may_repeat):
                if on_training_rows:
                    log.info("No held-out row fits, so training captions serve for %s", ", ".join(metrics))
                    if others := [name for name in self._metrics if name not in metrics]:
                        log.warning("Not measured, for lack of held-out rows: %s", ", ".join(others))
                return _Plan(batches, on_training_rows)
        return _Plan([], False)

    def _rows_of(self, plan: _Plan) -> ScoredRows:
        rows = self._training if plan.on_training_rows else self._held_out
        assert rows is not None
        return rows

    def _teachers_scores(
        self, task: Task, model: nn.Module, plan: _Plan, metrics: Mapping[str, Metric]
    ) -> dict[str, Score]:
        if not metrics:
            return {}
        cfg = self._stage.recipe
        settings = plain([cfg.seed, cfg.task, cfg.diffusion, cfg.eval.metrics, cfg.data.caption_prefix])
        setup = json.dumps([settings, plan, self._rows_of(plan).dataset.fingerprint()], sort_keys=True)
        digest = hashlib.sha256(setup.encode()).hexdigest()
        if self.teacher.get("setup") == digest:
            return {name: Score(**record) for name, record in self.teacher["scores"].items()}
        log.info("Measuring the teacher's %s", ", ".join(metrics))
        scores = self._scores(task, model, plan, metrics, "by_teacher")
        if all(math.isfinite(score.value) for score in scores.values()):  # another precision may mend it
            self.teacher = {"setup": digest, "scores": {name: s.record() for name, s in scores.items()}}
        return scores

    def _scores(
        self, task: Task, model: nn.Module, plan: _Plan, metrics: Mapping[str, Metric], maker: str
    ) -> dict[str, Score]:
        """`maker` is the task's name for the clips that count as generated."""
        world = self._world
        networks = nn.ModuleList(m for m in metrics.values() if isinstance(m, nn.Module))
        networks.to(world.device)
        numbers = range(world.rank, len(plan.batches), world.size)
        with reporting_overflow("eval.metrics", self._stage.train.precision, world) as spoiled:
            mine = {
                number: self._measured(task, model, self._rows_of(plan), plan.batches[number], metrics, maker)
                for number in numbers
            }
        networks.cpu()
        everyone = {number: rows for found in world.gather(mine) for number, rows in found.items()}
        results = [everyone[number] for number in sorted(everyone) if everyone[number]]
        scores = world.on_main(lambda: self._summarise(results, plan, metrics))
        return {name: s._replace(value=math.nan) for name, s in scores.items()} if spoiled else scores

    def _measured(
        self,
        task: Task,
        model: nn.Module,
        rows: ScoredRows,
        planned: Batch,
        metrics: Mapping[str, Metric],
        maker: str,
    ) -> dict[str, Tensor]:
        samples = dict(rows.load(list(dict(planned.draws)), planned.bucket))
        # A file may have gone since the plan was made.
        if not (draws := [(row, repeat) for row, repeat in planned.draws if row in samples]):
            return {}
        batch = rows.dataset.collate([samples[row] for row, _ in draws])
        labels = [f"{row}, {repeat}" if repeat else row for row, repeat in draws]

        def clips(purpose: str, names: set[str]) -> dict[str, Any]:
            seeds = [derive_seed(self._stage.seed, purpose, label) for label in labels]
            asked = {maker if name == "generated" else name: name for name in names}
            with autocast(self._stage.train.precision, self._world.device):
                given = task.clips_to_score(model, batch, planned.bucket, seeds, set(asked))
            if lacking := sorted(name for name in asked if name not in given):
                cfg = self._stage.recipe
                raise UserError(
                    f"eval.metrics: needs '{lacking[0]}' clips, which the task "
                    f"'{cfg.task.type}' does not give for {cfg.data.dataset.type}"
                )
            return {name: given[key] for key, name in asked.items()}

        wanted = {name for metric in metrics.values() for name in _inputs(metric)}
        inputs = clips("scoring noise", wanted - {"resampled"})
        if "resampled" in wanted:
            inputs["resampled"] = clips("second scoring noise", {"generated"})["generated"]
        found = {}
        for name, metric in metrics.items():
            result = torch.as_tensor(metric.measure(**{key: inputs[key] for key in _inputs(metric)}))
            if result.shape[:1] != (len(draws),):
                shape = list(result.shape)
                raise UserError(
                    f"eval.metrics: {name} should give a row for each of {len(draws)} clips, not {shape}"
                )
            found[name] = result.cpu()
        return found

    def _summarise(
        self, results: list[dict[str, Tensor]], plan: _Plan, metrics: Mapping[str, Metric]
    ) -> dict[str, Score]:
        scores = {}
        clips = "; ".join(dict.fromkeys(str(batch.bucket) for batch in plan.batches))
        clips += ", for training captions" * plan.on_training_rows
        for name, metric in metrics.items():
            if (count := sum(len(result[name]) for result in results)) < metric.min_samples:
                slot = longest_slot(self._stage)
                log.warning("%s is not measured: only %d held-out rows fit %s", name, count, slot)
                continue
            value = float(metric.summarise(torch.cat([result[name] for result in results])))
            scores[name] = Score(value, str(metric.extractor), count, clips, str(metric.preprocessing))
        return scores
