from pathlib import Path

import pytest
import torch
from support import cluster, runs

from cineloom.engine.checkpoint.stored import checkpoint_folder

PLUGINS = f"imports=[{cluster.HERE / 'cluster_plugin.py'}, {Path(__file__).with_name('sharding_plugin.py')}]"


def train(run_dir, strategy, ranks, *options):
    shared = [PLUGINS, "model.type=Ragged", "optimizer={type: AdamW8bit, lr: 1e-3, weight_decay: 0.1}"]
    shared += ["train.steps=4", f"train.grad_accum={12 // ranks}", "checkpoint.every=2"]
    cluster.train(run_dir, *shared, f"parallel.strategy={strategy}", *options, ranks=ranks)
    return runs.tensors(runs.latest(run_dir))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("saved")
    train(run_dir, "fsdp", 2)
    return run_dir


def test_it_resumes_exactly_on_as_many_ranks(tmp_path, saved):
    train(tmp_path, "fsdp", 2, f"resume={checkpoint_folder(saved, 2)}")
    runs.assert_same_state(tmp_path, saved)


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 1), ("ddp", 2), ("fsdp", 3), ("hsdp", 4)])
def test_it_continues_under_any_strategy_on_any_number_of_ranks(tmp_path, saved, strategy, ranks):
    found = train(tmp_path, strategy, ranks, f"resume={checkpoint_folder(saved, 2)}")
    expected = runs.tensors(runs.latest(saved))
    assert found.keys() == expected.keys()
    assert sum(tensor.dtype == torch.uint8 for tensor in expected.values()) == 2 * 3
    for name, tensor in expected.items():
        # The ranks' sums round otherwise, which takes a rare moment to the next level.
        differs = ~torch.isclose(found[name].float(), tensor.float(), rtol=1e-3, atol=1e-9)
        assert found[name].dtype == tensor.dtype and differs.float().mean() < 0.01, name
    assert runs.losses(tmp_path) == pytest.approx(runs.losses(saved)[2:], rel=1e-5)
