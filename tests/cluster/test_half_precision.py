import json
from pathlib import Path

import pytest
from support import cluster, gradients, runs

PLUGINS = f"imports=[{cluster.HERE / 'cluster_plugin.py'}, {Path(__file__).with_name('sharding_plugin.py')}]"


def train(run_dir, strategy, precision, ranks=2):
    options = [PLUGINS, "model.type=Mixed", gradients.SGD, "hooks=[{type: Traffic}]", "train.steps=1"]
    options += [f"train.grad_accum={8 // ranks}", "train.activation_checkpointing=full"]
    options += [f"parallel.strategy={strategy}", f"train.precision={precision}"]
    cluster.train(run_dir, *options, ranks=ranks)
    return json.loads((run_dir / "traffic.json").read_text())


@pytest.fixture(scope="module")
def float32_bytes(tmp_path_factory):
    return train(tmp_path_factory.mktemp("float32"), "fsdp", "fp32")


@pytest.mark.parametrize(("precision", "strategy", "ranks"), [("bf16", "fsdp", 2), ("fp16", "hsdp", 4)])
def test_sharding_gathers_half_the_bytes_and_gives_the_gradients_of_ddp(
    tmp_path, float32_bytes, precision, strategy, ranks
):
    train(tmp_path / "ddp", "ddp", precision)
    gathered = train(tmp_path / strategy, strategy, precision, ranks)
    assert gathered / float32_bytes == pytest.approx(0.5, abs=0.03)
    gradients.assert_same(tmp_path / strategy, tmp_path / "ddp", 1e-6)  # far below half precision's rounding
    runs.assert_same_state(tmp_path / strategy, tmp_path / "ddp", 1e-6)
