"""The EMA's warm-up."""

import pytest
import torch
from support import cluster, runs

import cineloom
from cineloom.engine.checkpoint.stored import Checkpoint, checkpoint_folder
from cineloom.utils.config.parse import read_yaml

WARM = {"ema": {"decay": 0.3, "warmup": "auto"}, "checkpoint": {"every": 1, "keep": 0}}
DECAYS = [0, (1 / 2) ** 8, (2 / 3) ** 8, (3 / 4) ** 8, (4 / 5) ** 8, (5 / 6) ** 8, (6 / 7) ** 8, 0.3, 0.3]


def train(run_dir, steps, **more):
    cineloom.train(cluster.HERE / "points.yaml", WARM | {"run_dir": run_dir, "train.steps": steps} | more)


def assert_average_of(run_dir, steps, decays, network="model"):
    """The last checkpoint's average is that of the raw weights at `steps`."""
    expected = {}
    for step, decay in zip(steps, decays, strict=False):
        raw = Checkpoint(checkpoint_folder(run_dir, step)).trained_weights("raw", network)
        expected = {name: decay * expected.get(name, 0) + (1 - decay) * raw[name] for name in raw}
    checkpoint = runs.latest(run_dir)
    prefix = "" if network == "model" else f"networks/{network}/"
    names, found = checkpoint.listed(f"{prefix}ema/"), checkpoint.trained_weights("ema", network)
    assert any(not torch.equal(found[name], raw[name]) for name in names)
    for name in names:
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=1e-6)


def test_val_loss_follows_what_was_learned_from_the_first_steps(tmp_path, clips):
    def val_losses(name, **ema):
        settings = {"run_dir": tmp_path / name, "data.path": clips, "data.val_path": clips}
        settings |= {"train.steps": 20, "optimizer.lr": 0.02, "eval.every": 10, "log.report": False}
        recipe = {key: value for key, value in read_yaml(runs.TINY).items() if key != "ema"}
        run_dir = cineloom.train(recipe, settings | {"ema": ema})
        return [line["val_loss"] for line in runs.metrics(run_dir) if "val_loss" in line]

    raw, averaged = val_losses("raw"), val_losses("averaged", decay=0.9999)
    for learned, found, stale in zip(
        raw, averaged, val_losses("cold", decay=0.9999, warmup=False), strict=True
    ):
        assert abs(found - learned) < 0.2 * (stale - learned)


def test_the_decay_rises_to_the_configs_and_a_resume_goes_on_with_it(tmp_path):
    train(tmp_path, 4)
    train(tmp_path, 9)
    assert_average_of(tmp_path, range(1, 10), DECAYS)


def test_an_average_that_a_resume_adds_warms_up_from_there(tmp_path):
    train(tmp_path, 3, **{"ema.decay": None})
    train(tmp_path, 5)
    train(tmp_path, 7)
    assert_average_of(tmp_path, range(4, 8), DECAYS)


def test_a_network_with_turns_counts_its_own_updates(tmp_path):
    plugins = {"imports": [cluster.HERE / "network_plugins.py"], "task": {"type": "Irregular"}}
    train(tmp_path, 7, model={"type": "Skipping"}, **plugins)
    assert_average_of(tmp_path, [1, 3, 5, 7], DECAYS, "critic")


def test_a_skipped_update_does_not_count(tmp_path):
    options = ["ema={decay: 0.3, warmup: auto}", cluster.EVERY_STEP, "task.bad_calls=[2]", "train.steps=4"]
    assert "Skipped an update" in cluster.train(tmp_path, *options, "parallel.strategy=fsdp", ranks=2).err
    train(tmp_path, 6, **{"train.grad_accum": 2})
    assert_average_of(tmp_path, range(1, 7), DECAYS)


@pytest.mark.parametrize("warmup", [False, True])
def test_auto_keeps_what_the_run_had(tmp_path, warmup):
    train(tmp_path, 1, **{"ema.warmup": warmup})
    train(tmp_path, 2)
    assert runs.latest(tmp_path).config["ema"]["warmup"] is warmup
