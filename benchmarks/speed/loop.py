"""What the loop costs on a small model with AdamW, beside a bare one on the same model and tensors."""

import copy
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .inline import train_with
from .jobs import cineloom
from .timing import Row, duration

UPDATES, BATCHES = 300, 10  # as many updates go before, in which every row is met and cached
MOST_OVERHEAD = 0.05


class BareLoop:
    """The same arithmetic on ready tensors: the loss, clipping, fused AdamW and the EMA."""

    def __init__(self, training: Any) -> None:
        self.task, self.cfg = training.task, training.cfg
        self.model = copy.deepcopy(training.task.model)
        self.parameters = list(self.model.parameters())
        self.averages = [parameter.detach().clone() for parameter in self.parameters]
        self.optimizer = torch.optim.AdamW(self.parameters, 2e-3, weight_decay=0, fused=True)
        batches = [training._source[g].batch for g in range(BATCHES)]
        self.batches = itertools.cycle([self.task.encoders.encode(batch) for batch in batches])

    def update(self) -> None:
        encoded, text = next(self.batches)
        latents, (tokens, mask) = (
            self.task.auto_encoder.sample_latents(encoded),
            self.task._drop_captions(text),
        )
        loss = self.task.diffusion.loss(lambda x, t: self.model(x, t, y=tokens, y_mask=mask), latents)
        loss.mean().backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, self.cfg.train.clip_norm, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(self.averages, self.parameters, 1 - self.cfg.ema.decay)


def rows() -> Iterator[Row]:
    turns: list[tuple[float, float, float]] = []  # our time, how much of it was loading, and the bare time
    state: dict[str, Any] = {}

    def take_turns(training: Any) -> None:
        """After every update, so that a machine's changing speed reaches both sides alike."""
        ours = time.perf_counter() - state.get("started", 0.0)
        if training.step < UPDATES - BATCHES:
            return
        bare = state["bare"] = state.get("bare") or BareLoop(training)
        started = time.perf_counter()
        bare.update()
        loading = training.metrics["data_wait"] * training.metrics["step_s"]
        turns.append((ours, loading, time.perf_counter() - started))
        state["started"] = time.perf_counter()

    with tempfile.TemporaryDirectory() as scratch:
        settings = {"run_dir": str(Path(scratch, "run")), "auto_encoder.fit_steps": 2, "preview.every": 0}
        settings |= {"recipes": "first_release"}
        cineloom("cache", {"base": "t2v"}, *(f"{key}={value}" for key, value in settings.items()))
        train_with(take_turns, "t2v", settings | {"train.steps": 2 * UPDATES})
    ours, loading, bare = np.mean(turns[-UPDATES:], axis=0)  # a mean, as only some updates write metrics
    peer = f"a bare loop, {duration(bare)}"
    for work, seconds, target in (
        ("The loop's cost on a 0.9M transformer, given its batches", ours - loading, MOST_OVERHEAD),
        ("The same, with loading in the training process", ours, None),
    ):
        overhead = float(seconds / bare) - 1
        row = Row(work, duration(seconds), peer, f"{overhead:+.1%}")
        yield row._replace(target=f"under {target:.0%}", met=overhead < target) if target else row
