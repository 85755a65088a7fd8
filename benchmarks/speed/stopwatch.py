"""A plugin that times each update of a job, and prints the times as JSON."""

import json
import time
from typing import Any

import numpy as np

from cineloom import HOOK


@HOOK.register_class()
class Stopwatch:
    """`busy` is the CPU time of the training thread, which stands still while it waits for other ranks."""

    def before_train(self, training: Any) -> None:
        self.marks = [(time.perf_counter(), time.thread_time())]

    def after_step(self, training: Any) -> None:
        self.marks.append((time.perf_counter(), time.thread_time()))

    def after_train(self, training: Any) -> None:
        wall, busy = np.diff(training.world.gather(self.marks), axis=1).transpose(2, 0, 1).tolist()
        if training.world.is_main:
            print(json.dumps({"wall": wall, "busy": busy, "batch_sizes": training.cfg.data.batch_sizes}))
