"""A plugin that notes how much CPU time a job has used at each of its checkpoints."""

import os
from pathlib import Path

from cineloom import HOOK, Hook
from cineloom.engine.run_folder import append_json_lines
from cineloom.utils.interfaces.training import Training


@HOOK.register_class("cpu_clock")
class CpuClock(Hook):
    def __init__(self, file: str) -> None:
        self.file = Path(file)

    def before_save(self, training: Training) -> None:
        append_json_lines(self.file, [{"step": training.step, "cpu_s": sum(os.times()[:4])}])
