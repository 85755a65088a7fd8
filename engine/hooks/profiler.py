"""`profile`: a trace of a few updates."""

import logging

from torch.profiler import ProfilerActivity, profile

from ...utils.files import replacing, write_text
from ...utils.interfaces.training import Hook, Training
from ..profiling.speed import quieten_profiler

log = logging.getLogger(__name__)

TABLE_ROWS = 40


class Profiler(Hook):
    """Writes `profile/step_N_rankR.json` for Perfetto, and the costliest operators as `.txt`.

    Ranks differ only in their slot, so `ranks` has one for each slot.
    """

    def __init__(self, after: int, steps: int, ranks: range) -> None:
        self._after, self._steps, self._ranks = after, steps, ranks
        self._start: int | None = None  # the step after which the trace begins
        self._trace: profile | None = None

    def before_train(self, training: Training) -> None:
        if training.world.rank in self._ranks and training.step < training.total_steps:
            # A short run gives up the warm-up, and not the trace.
            latest = max(training.step, training.total_steps - self._steps)
            self._start = min(training.step + self._after, latest)
            self.after_step(training)

    def after_step(self, training: Training) -> None:
        if training.step == self._start:
            quieten_profiler()
            on_cuda = training.world.device.type == "cuda"
            activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_cuda]
            self._trace = profile(activities=activities, record_shapes=True, acc_events=True)
            self._trace.start()
        elif self._start is not None and training.step == self._start + self._steps:
            self.after_train(training)

    def after_train(self, training: Training) -> None:
        if (trace := self._trace) is None:
            return
        self.close()
        path = training.run_dir / "profile" / f"step_{training.step:08d}_rank{training.world.rank}.json"
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as temporary:
            trace.export_chrome_trace(str(temporary))
        order = f"self_{'cuda' if training.world.device.type == 'cuda' else 'cpu'}_time_total"
        write_text(path.with_suffix(".txt"), trace.key_averages().table(sort_by=order, row_limit=TABLE_ROWS))
        log.info("Wrote the trace %s", path)

    def close(self) -> None:
        trace, self._trace = self._trace, None
        if trace is not None:
            trace.stop()
