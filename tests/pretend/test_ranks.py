"""Two ranks, each on a pretend device of its own."""

import pytest
from support import gradients, pretend, runs


@pytest.fixture(scope="module")
def alone(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    options = [*gradients.shaken_start(folder, clips), gradients.SGD, "train.steps=2"]
    pretend.train(folder / "run", clips, *options, "train.grad_accum=2")
    return folder / "run", options


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_devices_equal_one_with_accumulation(strategy, alone, clips, tmp_path):
    reference, options = alone
    watched = ["preview={every: 2, count: 1}", f"data.val_path={clips}", "eval={every: 2, max_samples: 2}"]
    pretend.train(tmp_path, clips, *options, *watched, f"parallel.strategy={strategy}", ranks=2)
    runs.assert_same_state(tmp_path, reference, 1e-4)
    gradients.assert_same(tmp_path, reference, 1e-3)
