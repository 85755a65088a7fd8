"""A card that is too small, in training and in the trials of `data.batch_sizes=auto`."""

import math

import pytest
import torch
import yaml
from support import pretend, runs

from cineloom.engine.profiling.batch_sizes import choose_batch_sizes
from cineloom.engine.profiling.out_of_memory import advising_on_memory

# From 4 samples on, the last rank's backward pass wants more memory than any estimate foresees.
GREEDY = """
import os, torch
from cineloom import TASK, DiffusionTask

@TASK.register_class()
class Greedy(DiffusionTask):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if len(loss) >= 4 and int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1)):
            hook = next(model.parameters()).register_hook(lambda g: hook.remove() or g.new_empty(2**58))
        return loss
"""
AUTO = ["data.batch_sizes=auto", "data.max_batch_size=8", "data.frame_lens=[1]", "data.sample_fps=[8]"]


@pytest.fixture
def greedy(tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY)
    return [f"imports=[{tmp_path / 'greedy.py'}]", "task.type=Greedy", "train.steps=2"]


def test_training_says_what_to_change(greedy, clips, tmp_path):
    result = pretend.train(tmp_path / "run", clips, *greedy, "data.batch_sizes=4", expect=1)
    assert "error: out of memory" in result.err and "lower train.memory_gb" in result.err
    assert "Traceback" not in result.err


@pytest.mark.parametrize(("train", "ranks"), [(pretend.train, 1), (runs.train, 2)], ids=["card", "ddp"])
def test_a_trial_that_runs_out_sets_the_limit_and_leaves_no_trace(train, ranks, greedy, clips, tmp_path):
    result = train(tmp_path / "auto", clips, *greedy, *AUTO, ranks=ranks)
    assert "4 samples of 1 frames do not fit" in result.err
    assert yaml.safe_load((tmp_path / "auto/config.yaml").read_text())["data"]["batch_sizes"] == {"1": 2}
    train(tmp_path / "given", clips, *greedy, *AUTO, "data.batch_sizes=2", ranks=ranks)
    runs.assert_same_state(tmp_path / "auto", tmp_path / "given")


def test_sharded_trials_say_what_to_change(greedy, clips, tmp_path):
    result = runs.train(tmp_path / "run", clips, *greedy, *AUTO, "parallel.strategy=fsdp", ranks=2, expect=1)
    assert "out of memory" in result.err and "Lower data.max_batch_size" in result.err


class Cliff:
    """Trials whose frames get cheaper after the doubling, and that have room for no more than it measured."""

    frame_counts, room = (1, 16), 100

    def memory(self, frames, size):
        return size if size <= 4 else math.inf

    def times(self, sizes, rounds):
        assert max(sizes.values()) <= 4, "out of memory"
        return {f: size * (1.0 if f > 1 else 0.5 if rounds == 2 else 0.25) for f, size in sizes.items()}


def test_a_size_beyond_those_measured_is_tried_before_it_is_chosen():
    assert choose_batch_sizes(Cliff(), 64) == {"1": 4, "16": 2}


def test_a_program_can_still_catch_torchs_error_and_other_errors_pass():
    with pytest.raises(torch.OutOfMemoryError, match="advice"), advising_on_memory("advice"):
        torch.empty(2**58)
    with pytest.raises(RuntimeError, match="negative dimension"), advising_on_memory("advice"):
        torch.empty(-1)
