"""The one training loop."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import cached_property, partial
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
from .rescue import Action, Rescue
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
        self._rescue, self._epoch_ended, self._totals = Rescue(self.world), False, dict[str, float]()
        self._announced_step = self._saved_step = self.step
        self.total_steps = self._planned_steps()

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def has_failed(self) -> bool:
        """On another rank, whose error ends the job."""
        return self._rescue.has_failed

    def run(self) -> None:
        """Train until the last step, until a signal asks to stop, or until a rank fails."""
        micro_batches = feed(self._source, self._stage, self._updater, self.progress.micro_batches)
        with ExitStack() as stack:
            for hook in reversed(self._hooks):
                stack.callback(hook.close)
            stack.enter_context(closing(micro_batches))
            saver = stack.enter_context(Saver(self._stage, self._state.encoders, self.world))
            for hook in self._hooks:
                hook.before_train(self)
            first_step = self.step

            with self._rescue.guarding(partial(self._save_after_failure, saver)):
                while self.step < self.total_steps and not self.stopping:
                    if self.step <= first_step + 1:  # the first update makes the optimizers' state
                        self._check_state()
                    if self._update(micro_batches):
                        self._rescue.complete(self._after_step())
                    if self._checkpoint_due():
                        saver.wait()
                        self._rescue.check_in()
                        self._rescue.complete(self._before_save())
                        self._rescue.check_in()
                        self._save(saver)
                    saver.poll()
            if self.has_failed:
                self.stopping = True
                return

            saver.finish()
            saver.prune(self.step, self.progress.best_step)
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

    def _check_state(self) -> None:
        self._rescue.check_in()
        with self._rescue.in_company():
            self._rescue.unsound()  # what fails here would fail in a save
            self._state.check()

    def _checkpoint_due(self) -> bool:
        every = self._stage.checkpoint.every
        is_wanted = self.stopping or self.step in (self.total_steps, self.progress.best_step)
        is_due = any(map(self.due, every if isinstance(every, list) else [every]))
        return self.step > self._saved_step and (is_wanted or is_due)

    def _save(self, saver: Saver, prune: bool = True) -> None:
        with self._rescue.in_company():
            self._rescue.unsound()  # a second try would fail as well
            snapshot = self._state.snapshot(self.progress, self.total_steps)
        self._saved_step = self.step
        saver.save(snapshot, prune)

    def _save_after_failure(self, saver: Saver) -> None:
        """It prunes nothing, since what made the run fail may have harmed the weights unseen."""
        if self.step > self._saved_step and self._rescue.agree(self._state.is_finite()):
            saver.wait()
            self._rescue.persist(self._before_save())
            self._save(saver, prune=False)
            saver.wait()
            log.info("Saved step %d before stopping. The same command continues from there", self.step)
        saver.wait()
        try:
            saver.finish()
        except (RunError, UserError) as error:
            log.warning("The next start uploads what the mirror lacks, since this failed: %s", error)

    def _update(self, micro_batches: Iterator[MicroBatch]) -> bool:
        """Try one update, and say whether it was made."""
        started, progress, rescue = time.perf_counter(), self.progress, self._rescue
        if self._stage.mesh.sequence > 1:  # reading is then a collective, which a failed rank would not join
            rescue.check_in()
        batches = list(islice(micro_batches, self._stage.accumulation))
        count = partial(self._counts, batches, waited=time.perf_counter() - started)
        rescue.check_in()
        with rescue.in_company():
            if self._state.task_has_state:  # which a loss that failed may have changed half way
                rescue.unsound()
            outcome = self._updater.update(batches, self.step, self.total_steps, count)
        if outcome.totals["failed"]:  # nothing was applied, and no rank is left waiting
            if self._state.task_has_state:
                rescue.unsound()
            if outcome.failure:
                raise outcome.failure
            rescue.check_in()
        progress.micro_batches += self._stage.per_update
        self.stopping, self._totals = outcome.totals["stop"] > 0, outcome.totals
        if not outcome.applied:
            self._rejects.settle(outcome.totals)
            self._skip(outcome, batches)
            return False
        epoch = self._source.order.slots.samples_before(progress.micro_batches) // self._epoch_samples
        self._epoch_ended, progress.epoch = epoch > progress.epoch, epoch
        progress.step += 1
        progress.skipped_in_a_row = 0
        speed = speed_metrics(outcome.totals, time.perf_counter() - started, self.world)
        self.metrics = outcome.metrics | speed
        return True

    def _after_step(self) -> list[Action]:
        hooks = (partial(hook.after_step, self) for hook in self._hooks)
        return [partial(self._rejects.settle, self._totals), *hooks, self._track_best]

    def _before_save(self) -> list[Action]:
        """Once in a step, though a failure may bring it to a save again."""
        is_first, self._announced_step = self.step > self._announced_step, self.step
        return [partial(hook.before_save, self) for hook in self._hooks if is_first]

    def _counts(self, batches: Sequence[MicroBatch], waited: float) -> dict[str, float]:
        self._rescue.unsound()  # the passes are done, and the optimizers come next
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
                f"The run stops after step {self.step}, and its earlier checkpoints are kept"
            )

    def _track_best(self) -> None:
        name, progress = self._stage.checkpoint.best, self.progress
        if not name or not self.due(self._stage.eval.every):
            return
        if name not in self.metrics:
            raise UserError(
                f"checkpoint.best: the evaluation gave no '{name}'. {suggest(name, self.metrics)}"
            )
        score, sign = float(self.metrics[name]), 1 if self._stage.checkpoint.best_mode == "max" else -1
        # Of equal scores the later is best, or a score that cannot move would pick the first weights.
        if sign * score >= (-math.inf if progress.best_score is None else sign * progress.best_score):
            progress.best_score, progress.best_step = score, self.step

    @cached_property
    def _epoch_samples(self) -> int:
        return len(self._source.dataset) + self._source.dataset.repeated_draws()

    def _planned_steps(self) -> int:
        stage, progress = self._stage, self.progress
        # Skipped updates use up samples, so counting epochs anew could move the end and the schedule.
        if stage.resumed and self._state.has_length_of(stage.resumed):
            return int(stage.resumed.info["total_steps"])
        if stage.train.epochs is None:
            return stage.train.steps or 0
        samples = stage.train.epochs * self._epoch_samples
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
