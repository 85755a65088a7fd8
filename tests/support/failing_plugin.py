"""Components that fail on cue, for the `points` recipe. They behave once the file `CUE` is gone."""

import os
from pathlib import Path

import torch

from cineloom import DATASETS, HOOK, TASK


def fail_if_cued(place, is_due):
    """`CUE` holds where to fail, and on which ranks."""
    if is_due and (cue := Path(os.environ["CUE"])).exists():
        where, *ranks = cue.read_text().split()
        if where == place and os.environ.get("RANK", "0") in ranks:
            raise ZeroDivisionError(f"the {place}'s own words")


@DATASETS.register_class()
class FailingPoints(DATASETS.target({"type": "Points"})):
    calls = 0

    def collate(self, samples):
        self.calls += 1
        fail_if_cued("data", self.calls == 4)
        return torch.utils.data.default_collate(samples)


@TASK.register_class()
class FailingLoss:
    def __init__(self, model):
        self.model = model

    def loss(self, model, batch, step):
        output = model(batch["x"], True)
        fail_if_cued("loss", step == 3)
        return (output - batch["x"].roll(1, 1)).square().mean(1)


@HOOK.register_class()
class FailingHook:
    def after_step(self, training):
        fail_if_cued("hook", training.step == 3)

    def before_save(self, training):
        fail_if_cued("save", training.step == 4)


@HOOK.register_class()
class Counting:
    calls = 0

    def after_step(self, training):
        self.calls += 1

    def before_save(self, training):
        (training.run_dir / f"saving {training.step} on {training.world.rank}").touch(exist_ok=False)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
