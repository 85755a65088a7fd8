"""The one training loop."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from typing import Literal

import torch
from torch import Tensor, nn

from ...utils.errors import RunError, UserError, suggest
from ...utils.interfaces.data import Dataset
from ..checkpoint.saver import Saver
from ..checkpoint.snapshot import Progress, RunState
from ..checkpoint.stored import MODEL
from ..data.feed import feed
from ..data.loader import MicroBatch, MicroBatches
from ..data.rejects import Rejects
from ..distributed.inference import Copies, Replacements
from ..distributed.shards import whole
from ..distributed.world import World
from ..profiling.speed import rank_costs, speed_metrics
from ..setup.plan import Stage
from ..signals import stop_requested
from .update import Outcome, Updater

log = logging.getLogger(__name__)


class Trainer:
    """Trains any task. Hooks see it as `utils.interfaces.training.Training`."""

    def __init__(
        self,
        stage: Stage,
        updater: Updater,
        state: RunState,
        copies: Copies,
        source: MicroBatches,
        rejects: Rejects,
    ) -> None:
        self.cfg, self.run_dir = stage.record, stage.folder
        self.world, self.task = updater.world, updater.task
        self.progress = state.restore(stage.resumed) if stage.resumed else Progress()
        self.metrics: dict[str, float] = {}
        self.stopping = False
        self._stage, self._updater, self._state, self._copies = stage, updater, state, copies
        self._source, self._rejects, self._hooks = source, rejects, list(state.hooks.values())
        self._epoch_ended = False
        self.total_steps = self._planned_steps()

    @property
    def step(self) -> int:
        return self.progress.step

    def run(self) -> None:
        """Train until the last step, or until a signal asks to stop."""
        micro_batches = feed(self._source, self._stage, self.world, self.progress.micro_batches)
        with ExitStack() as stack:
            for hook in reversed(self._hooks):
                stack.callback(hook.close)
            stack.enter_context(closing(micro_batches))
            saver = stack.enter_context(Saver(self._stage, self._state.encoders, self.world))
            for hook in self._hooks:
                hook.before_train(self)
            saved_step = first_step = self.step

            while self.step < self.total_steps and not self.stopping:
                if self.step <= first_step + 1:  # the first update makes the optimizers' state
                    self._state.check()
                improved = False
                if self._update(micro_batches):
                    for hook in self._hooks:
                        hook.after_step(self)
                    improved = self._track_best()
                saver.poll()
                wanted = improved or self.stopping or self.step == self.total_steps
                if self.step > saved_step and (wanted or self._checkpoint_due()):
                    saver.wait()
                    for hook in self._hooks:
                        hook.before_save(self)
                    saver.save(self._state.snapshot(self.progress, self.total_steps))
                    saved_step = self.step

            saver.wait()
            self.world.on_main(lambda: saver.prune(self.progress.best_step))
            for hook in self._hooks:
                hook.after_train(self)

    def due(self, every: int | Literal["epoch"]) -> bool:
        if not every:
            return False
        return self.step == self.total_steps or (
            self._epoch_ended if every == "epoch" else self.step % every == 0
        )

    def trained_weights(self) -> dict[str, Tensor]:
        parameters = dict(self.task.model.named_parameters())
        trained = {name: t for name, t in self.task.model.state_dict().items() if name in parameters}
        trained |= self._averages().get(MODEL, {})
        return {name: whole(tensor).to("cpu", copy=True) for name, tensor in trained.items()}

    @contextmanager
    def inference_model(self) -> Iterator[nn.Module]:
        with torch.no_grad():
            yield self._copies.whole(MODEL, self._averages())

    def inference_task(self) -> AbstractContextManager[nn.Module]:
        return self._copies.in_task(self._averages())

    def _averages(self) -> Replacements:
        return {name: own.ema.weights for name, own in self._updater.optimizations.items() if own.ema}

    def _checkpoint_due(self) -> bool:
        every = self._stage.checkpoint.every
        return any(map(self.due, every if isinstance(every, list) else [every]))

    def _update(self, micro_batches: Iterator[MicroBatch]) -> bool:
        """Try one update, and say whether it was made."""
        started, progress = time.perf_counter(), self.progress
        batches = list(islice(micro_batches, self._stage.accumulation))
        count = partial(self._counts, batches, waited=time.perf_counter() - started)
        outcome = self._updater.update(batches, self.step, self.total_steps, count)
        progress.micro_batches += self._stage.per_update
        self.stopping = outcome.totals["stop"] > 0
        self._rejects.settle(outcome.totals)
        if not outcome.applied:
            self._skip(outcome, batches)
            return False
        epoch = self._source.order.slots.samples_before(progress.micro_batches) // len(self._source.dataset)
        self._epoch_ended, progress.epoch = epoch > progress.epoch, epoch
        progress.step += 1
        progress.skipped_in_a_row = 0
        speed = speed_metrics(outcome.totals, time.perf_counter() - started, self.world)
        self.metrics = outcome.metrics | speed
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
        if self.progress.skipped_in_a_row >= self._stage.train.max_skipped:
            raise RunError(
                f"{self.progress.skipped_in_a_row} updates in a row were not finite (train.max_skipped). "
                f"The run stops after step {self.step}, and its checkpoints are whole"
            )

    def _track_best(self) -> bool:
        name, progress = self._stage.checkpoint.best, self.progress
        if not name or not self.due(self._stage.eval.every):
            return False
        if name not in self.metrics:
            raise UserError(
                f"checkpoint.best: the evaluation gave no '{name}'. {suggest(name, self.metrics)}"
            )
        score, sign = float(self.metrics[name]), 1 if self._stage.checkpoint.best_mode == "max" else -1
        # Of equal scores the later is best, or a score that cannot move would pick the first weights.
        if not sign * score >= (-math.inf if progress.best_score is None else sign * progress.best_score):
            return False
        progress.best_score, progress.best_step = score, self.step
        return True

    def _planned_steps(self) -> int:
        stage, progress = self._stage, self.progress
        # Skipped updates use up samples, so counting epochs anew could move the end and the schedule.
        if stage.resumed and self._state.has_length_of(stage.resumed):
            return int(stage.resumed.info["total_steps"])
        if stage.train.epochs is None:
            return stage.train.steps or 0
        samples = stage.train.epochs * len(self._source.dataset)
        return progress.step + stage.slots.updates_for(samples, stage.per_update, progress.micro_batches)


def _blame(outcome: Outcome, batches: Sequence[MicroBatch], dataset: Dataset, world: World) -> str:
    """Name the samples behind a non-finite update. A collective."""
    mine = [
        (math.isfinite(loss), [str(dataset.name(row)) for row in micro.rows])
        for micro, loss in zip(batches, outcome.losses, strict=True)
    ]
    everyone = [item for found in world.gather(mine) for item in found]
    bad_loss = [name for finite, names in everyone if not finite for name in names]
    names = bad_loss or [name for _, names in everyone for name in names]  # gradients are already mixed
    return f"the {'loss' if bad_loss else 'gradient'} is not finite on {', '.join(dict.fromkeys(names))}"
