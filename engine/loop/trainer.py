"""The one training loop."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from torch import nn

from ...utils.config import Config
from ...utils.errors import RunError, UserError, suggest
from ...utils.interfaces.data import Dataset, row_name
from ..checkpoint.saver import Saver
from ..checkpoint.snapshot import RunState
from ..checkpoint.state import Progress
from ..checkpoint.stored import Checkpoint
from ..data.loader import MicroBatch, MicroBatches, load_micro_batches
from ..data.rejects import Rejects
from ..data.splits import fingerprint
from ..distributed.world import World
from ..profiling.speed import rank_costs, speed_metrics
from ..setup.assembly import Parts
from ..signals import stop_requested
from .update import Outcome, Updater

log = logging.getLogger(__name__)


class Trainer:
    """Trains any task. Hooks see it as `utils.interfaces.training.Training`."""

    def __init__(
        self,
        cfg: Config,
        world: World,
        parts: Parts,
        updater: Updater,
        source: MicroBatches,
        rejects: Rejects,
    ) -> None:
        self.cfg, self.world, self.task, self.run_dir = cfg, world, parts.task, Path(cfg.run_dir)
        self.hooks: dict[str, Any] = {}
        self.progress = Progress()
        self.metrics: dict[str, float] = {}
        self.stopping = False
        self._updater, self._source, self._rejects = updater, source, rejects
        self._per_update: int = world.size * cfg.train.grad_accum
        self._state = RunState(cfg, updater, parts.frozen, self.hooks, fingerprint(source.dataset))
        self._epoch_ended = False
        self.total_steps = self._planned_steps()

    @property
    def step(self) -> int:
        return self.progress.step

    def run(self) -> None:
        """Train until the last step, or until a signal asks to stop."""
        micro_batches = load_micro_batches(self._source, self.progress.micro_batches, self.cfg, self.world)
        with ExitStack() as stack:
            stack.callback(self._call, "close")
            stack.enter_context(closing(micro_batches))
            saver = stack.enter_context(Saver(self.cfg, self._state.frozen, self.world))
            self._call("before_train", self)
            self._state.own_states()  # what cannot be stored should show now, and not at the first save
            saved_step = self.step

            while self.step < self.total_steps and not self.stopping:
                improved = False
                if self._update(micro_batches):
                    self._call("after_step", self)
                    improved = self._track_best()
                saver.poll()
                wanted = improved or self.stopping or self.step == self.total_steps
                if self.step > saved_step and (wanted or self._checkpoint_due()):
                    saver.wait()
                    saver.save(self._state.snapshot(self.progress, self.total_steps))
                    saved_step = self.step

            saver.wait()
            self.world.on_main(lambda: saver.prune(self.progress.best_step))
            self._call("after_train", self)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.progress = self._state.restore(checkpoint)
        # Skipped updates use up samples, so counting epochs anew could move the end and the schedule.
        same_plan = self._state.has_plan_of(checkpoint)
        self.total_steps = checkpoint.info["total_steps"] if same_plan else self._planned_steps()

    def due(self, every: int | Literal["epoch"]) -> bool:
        if not every:
            return False
        return self.step == self.total_steps or (
            self._epoch_ended if every == "epoch" else self.step % every == 0
        )

    def inference_model(self) -> AbstractContextManager[nn.Module]:
        return self._updater.model.inference_copy(self._updater.ema.weights if self._updater.ema else {})

    def _checkpoint_due(self) -> bool:
        every = self.cfg.checkpoint.every
        return any(map(self.due, every if isinstance(every, list) else [every]))

    def _update(self, micro_batches: Iterator[MicroBatch]) -> bool:
        """Try one update, and say whether it was made."""
        started, progress = time.perf_counter(), self.progress
        batches = list(islice(micro_batches, self.cfg.train.grad_accum))
        count = partial(self._counts, batches, waited=time.perf_counter() - started)
        outcome = self._updater.update(batches, self.step, self.total_steps, count)
        progress.micro_batches += self._per_update
        self.stopping = outcome.totals["stop"] > 0
        self._rejects.settle(outcome.totals)
        if not outcome.applied:
            self._skip(outcome, batches)
            return False
        epoch = self._source.order.slots.samples_before(progress.micro_batches) // len(self._source.dataset)
        self._epoch_ended, progress.epoch = epoch > progress.epoch, epoch
        progress.step += 1
        progress.skipped_in_a_row = 0
        self.metrics = {"loss": outcome.loss, "lr": outcome.lr, "grad_norm": outcome.grad_norm}
        self.metrics |= speed_metrics(outcome.totals, time.perf_counter() - started, self.world)
        return True

    def _counts(self, batches: Sequence[MicroBatch], waited: float) -> dict[str, float]:
        costs = rank_costs(self._updater.flops.take(), waited, self.world)
        return self._rejects.count(batches) | costs | {"stop": stop_requested()}

    def _skip(self, outcome: Outcome, batches: Sequence[MicroBatch]) -> None:
        if outcome.rescaled:
            log.debug("Step %d overflowed in float16, so the loss scale is lowered", self.step + 1)
            return
        blame = _blame(outcome, batches, self._source.dataset, self.world)
        log.warning("Skipped an update at step %d: %s", self.step + 1, blame)
        self.progress.skipped_in_a_row += 1
        if self.progress.skipped_in_a_row >= self.cfg.train.max_skipped:
            raise RunError(
                f"{self.progress.skipped_in_a_row} updates in a row were not finite (train.max_skipped). "
                f"The run stops after step {self.step}, and its checkpoints are whole"
            )

    def _track_best(self) -> bool:
        name, progress = self.cfg.checkpoint.best, self.progress
        if not name or not self.due(self.cfg.eval.every):
            return False
        if name not in self.metrics:
            raise UserError(
                f"checkpoint.best: the evaluation gave no '{name}'. {suggest(name, self.metrics)}"
            )
        score, sign = float(self.metrics[name]), 1 if self.cfg.checkpoint.best_mode == "max" else -1
        # Of equal scores the later is best, or a score that cannot move would pick the first weights.
        if not sign * score >= (-math.inf if progress.best_score is None else sign * progress.best_score):
            return False
        progress.best_score, progress.best_step = score, self.step
        return True

    def _planned_steps(self) -> int:
        if self.cfg.train.steps:
            return int(self.cfg.train.steps)
        slots, progress = self._source.order.slots, self.progress
        samples = self.cfg.train.epochs * len(self._source.dataset)
        return progress.step + slots.updates_for(samples, self._per_update, progress.micro_batches)

    def _call(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks.values():
            if hasattr(hook, event):
                getattr(hook, event)(*arguments)


def _blame(outcome: Outcome, batches: Sequence[MicroBatch], dataset: Dataset, world: World) -> str:
    """Name the samples behind a non-finite update. A collective."""
    mine = [
        (finite, [row_name(dataset, row) for row in micro.rows])
        for micro, finite in zip(batches, outcome.losses.isfinite().tolist(), strict=True)
    ]
    everyone = [item for found in world.gather(mine) for item in found]
    bad_loss = [name for finite, names in everyone if not finite for name in names]
    names = bad_loss or [name for _, names in everyone for name in names]  # gradients are already mixed
    return f"the {'loss' if bad_loss else 'gradient'} is not finite on {', '.join(dict.fromkeys(names))}"
