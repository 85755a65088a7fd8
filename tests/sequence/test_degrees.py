"""Which degrees are refused, and which one the memory plan takes."""

import re
from pathlib import Path

import pytest
from support import runs

from cineloom.engine.distributed.mesh import Mesh
from cineloom.engine.memory.budget import Budget
from cineloom.tools.cli import main
from cineloom.utils.config import Config

PLUGIN = f"imports=[{Path(__file__).with_name('counting_plugin.py')}]"
LONG = ["device=cuda", "data={resolution: [256, 256], frame_lens: [8], sample_fps: [8], batch_sizes: 1}"]
LONG += [
    "model={dim: 96, num_heads: 4, depth: 3}",
    "train={activation_checkpointing: none, feed_forward_chunks: 1}",
]


@pytest.fixture
def dry_run(tmp_path, capsys):
    def run(*overrides, expect=0):
        arguments = runs.train_arguments(tmp_path, tmp_path / "nowhere", *overrides)
        assert main(["train", *map(str, arguments), "--dry-run"]) == expect
        return capsys.readouterr()

    return run


def gigabytes(name, plan):
    return float(re.search(rf"  {name} +([\d.]+) GB", plan.out)[1])


@pytest.mark.parametrize(
    ("strategy", "shard_size", "degree", "shards"),
    [("ddp", "auto", 4, 1), ("fsdp", "auto", 4, 24), ("hsdp", 8, 4, 8), ("hsdp", 2, 4, 2), ("hsdp", 6, 4, 6)],
)
def test_splitting_leaves_the_weights_spread_as_they_were(strategy, shard_size, degree, shards):
    mesh = Mesh.of(Config(strategy=strategy, shard_size=shard_size, sequence=degree), 24, 8)
    assert (mesh.size, mesh.data_size, mesh.shards) == (24, 24 // degree, shards)


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        (["model.num_heads=4", "parallel={nproc: 6, sequence: 3}"], "work: 1, 2. With another .* also 4"),
        (
            ["model.num_heads=4", "parallel={nproc: 2, sequence: 4}"],
            "job's 2 ranks. The degrees that work: 1, 2",
        ),
        ([*runs.UNET, "parallel={nproc: 2, sequence: 2}"], "UNet3D cannot be split.* works is 1"),
    ],
)
def test_a_dry_run_refuses_a_degree_and_names_those_that_work(overrides, complaint, dry_run):
    assert re.search(complaint, dry_run(*overrides, expect=2).err)


def test_a_subclass_does_not_inherit_a_split_and_training_refuses_it(tmp_path, clips):
    options = [PLUGIN, "model={type: Blurring}", "parallel.sequence=2"]
    assert "Blurring cannot be split" in runs.train(tmp_path, clips, *options, expect=2).err
    assert not (tmp_path / "config.yaml").exists()


def test_auto_is_the_lowest_degree_that_fits_and_keeps_the_update(dry_run, monkeypatch):
    whole = dry_run(*LONG, "parallel.nproc=4")
    assert "sequence: 1" in whole.out
    peak = gigabytes("peak", whole)

    halved = dry_run(*LONG, "parallel.nproc=4", "train.grad_accum=3", f"train.memory_gb={0.7 * peak}")
    assert all(
        text in halved.out for text in ("sequence: 2", "grad_accum: 6", "per update: 12", "x sequence 2")
    )
    assert 0.5 < gigabytes("activations", halved) / gigabytes("activations", whole) < 0.56

    refused = dry_run(*LONG, "parallel.nproc=2", f"train.memory_gb={0.4 * peak}", expect=2)
    assert "up to parallel.sequence=4" in refused.err

    # Without `train.memory_gb`, a near miss is tried as it is.
    monkeypatch.setattr(Budget, "elsewhere", lambda _: Budget(True, 0.95e9 * peak))
    tried = dry_run(*LONG, "parallel.nproc=4")
    assert "sequence: 1" in tried.out and "On this machine, training needs" in tried.err
