"""A plugin that notes how much CPU time a job has used at each of its checkpoints."""

import json
import os

from cineloom import HOOK, Hook
from cineloom.utils.interfaces.training import Training


@HOOK.register_class("cpu_clock")
class CpuClock(Hook):
    def __init__(self, file: str) -> None:
        self.file = file

    def before_save(self, training: Training) -> None:
        with open(self.file, "a") as lines:  # noqa: PTH123
            lines.write(json.dumps({"step": training.step, "cpu_s": sum(os.times()[:4])}) + "\n")
