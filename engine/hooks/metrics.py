"""Writes the numbers that the loop and the other hooks recorded."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...utils.config.schema import Every
from ...utils.files import sync
from ...utils.interfaces.training import Hook, Training
from ...utils.logs import progress_bar
from ..profiling.speed import RATES
from ..run_folder import METRICS, append_json_lines, keep_json_lines

log = logging.getLogger(__name__)

LATEST = ("lr_", "peak_memory_gb_")  # of these, a line has the last value


class MetricsWriter(Hook):
    """`metrics.jsonl`, TensorBoard and the log. A line has each number's mean since the line before."""

    def __init__(self, every: Every, hooks: Iterable[Hook]) -> None:
        """`hooks` are told of each line."""
        self._every, self._hooks = every, list(hooks)
        self._values: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # a sum and a count
        self._board: Any = None
        self._written: Path | None = None

    def before_train(self, training: Training) -> None:
        if training.world.is_main:
            from torch.utils.tensorboard import SummaryWriter

            # Steps after the checkpoint are about to be trained, and logged, again.
            keep_json_lines(training.run_dir / METRICS, lambda line: line["step"] <= training.step, "step")
            self._board = SummaryWriter(str(training.run_dir), purge_step=training.step + 1, flush_secs=10)

    def after_step(self, training: Training) -> None:
        if not training.world.is_main:
            return
        for name, value in training.metrics.items():
            weight = training.metrics["step_s"] if name in RATES else 1
            self._values[name][0] += weight * float(value)
            self._values[name][1] += weight
        if training.due(self._every) or any(name.startswith("val_") for name in training.metrics):
            means = {name: total / count for name, (total, count) in self._values.items()}
            latest = {n: value for n, value in training.metrics.items() if f"{n}_".startswith(LATEST)}
            self._write(training, means | latest)
            self._values.clear()

    def _write(self, training: Training, values: dict[str, float]) -> None:
        self._written = training.run_dir / METRICS
        append_json_lines(self._written, [{"step": training.step} | values])
        for name, value in values.items():
            self._board.add_scalar(name, value, training.step)
        level = logging.INFO if any(name.startswith("val_") for name in values) else logging.DEBUG
        log.log(level, "step %d: %s", training.step, ", ".join(f"{n} {v:.4g}" for n, v in values.items()))
        for hook in self._hooks:
            hook.after_log(training, values)

    def close(self) -> None:
        if self._board is not None:
            self._board.close()

    def state_dict(self) -> dict[str, list[float]]:
        if self._written is not None:  # a checkpoint is being taken; the curves must not lag behind it
            sync(self._written)
            self._board.flush()
        return dict(self._values)

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self._values.update(state)


class ProgressBar(Hook):
    def __init__(self, label: str) -> None:
        self._label = label
        self._bar: Any = None
        self._loss: float | None = None

    def before_train(self, training: Training) -> None:
        show = training.world.is_main and training.step < training.total_steps
        self._bar = progress_bar(self._label, training.total_steps, "step", initial=training.step, show=show)

    def after_step(self, training: Training) -> None:
        loss = training.metrics["loss"]
        self._loss = loss if self._loss is None else 0.95 * self._loss + 0.05 * loss
        self._bar.set_postfix_str(f"loss {self._loss:.4f}", refresh=False)
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
