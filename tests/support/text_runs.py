"""Checks that hold for every text task, given a function that trains it."""

import json

import pytest
from support import runs


def lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


def assert_ranks_equal_one_process(train, folder, strategy):
    """SGD, since Adam would hide a wrong weighting of the whole gradient."""
    plain = ["optimizer={type: SGD, lr: 0.05}", "train.clip_norm=null"]
    train(folder / "one", *plain, "train.grad_accum=2")
    sharded = [f"parallel.strategy={strategy}", "train.activation_checkpointing=full"]
    train(folder / "two", *plain, *sharded, "train.grad_accum=1", ranks=2)
    runs.assert_same_state(folder / "one", folder / "two", tolerance=1e-5)
    for one, two in zip(runs.metrics(folder / "one"), runs.metrics(folder / "two"), strict=True):
        assert two == pytest.approx(one, rel=1e-4)


def assert_resume_is_exact(train, folder):
    """`train` must make four steps, and evaluate at the second and the fourth."""
    # The highest loss counts as best, so that the best lies before the resume and is not found again.
    every = [
        "checkpoint.every=1",
        "checkpoint.keep=0",
        "checkpoint.best=val_loss",
        "checkpoint.best_mode=max",
    ]
    train(folder / "whole", *every)
    train(folder / "resumed", *every, f"resume={folder / 'whole/checkpoints/step_00000003'}")
    runs.assert_same_state(folder / "whole", folder / "resumed")
    assert runs.metrics(folder / "whole")[-1] == runs.metrics(folder / "resumed")[-1]
    whole, resumed = (runs.latest(folder / name).info["progress"] for name in ("whole", "resumed"))
    assert whole == resumed
    assert whole["best_step"] == 2
    links = [(folder / "whole" / name).resolve().name for name in ("best", "latest")]
    assert links == ["step_00000002", "step_00000004"]
