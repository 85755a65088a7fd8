"""Start-up runs one way: from a read-only config to a plan, to parts that are built once."""

import copy
import pickle

import pytest
import torch
from support import cluster, jobs, runs

import cineloom
from cineloom.engine.distributed.mesh import Mesh
from cineloom.utils.config import load_config

COUNTED = """
import os
from cluster_plugin import Patches
from cineloom import AUTO_ENCODER, ENGINE

@AUTO_ENCODER.register_class()
class Counted(Patches):
    def __init__(self):
        super().__init__()
        print("built", flush=True)

@ENGINE.register_function()
def halved(cfg, world):
    cfg.train.steps //= 2
    ENGINE.build({"type": "train"}, cfg=cfg, world=world)
"""


def test_the_config_refuses_every_write_and_its_deep_copy_takes_them():
    cfg = pickle.loads(pickle.dumps(load_config(runs.TINY)))
    writes = [lambda: setattr(cfg.train, "steps", 1), lambda: cfg["data"].update(cache=True), cfg.model.clear]
    for write in writes:
        with pytest.raises(TypeError, match="read-only"):
            write()
    mine = copy.deepcopy(cfg)
    mine.train.steps = 1
    assert (mine["train"]["steps"], cfg.train.steps) == (1, 6)


def test_the_fit_trains_the_one_autoencoder_and_an_engine_may_change_its_config(tmp_path, clips):
    (tmp_path / "counted.py").write_text(COUNTED)
    options = [f"imports=[{cluster.HERE / 'cluster_plugin.py'}, {tmp_path / 'counted.py'}]"]
    options += ["auto_encoder={type: Counted, fit_steps: 2}", "engine.type=halved"]
    assert runs.train(tmp_path / "run", clips, *options).out.count("built") == 1
    assert (runs.saved_steps(tmp_path / "run/auto_encoder"), runs.saved_steps(tmp_path / "run")) == ([2], [3])


def test_a_dry_run_prints_the_plan_that_training_would_use(tmp_path, clips):
    def plan(*overrides):
        arguments = runs.train_arguments(tmp_path, clips, *options, *overrides)
        return jobs.run("train", *arguments, "--dry-run")

    options = [cluster.PLUGIN, "auto_encoder={type: Patches, fit_steps: 2}", "data.cache=auto"]
    new = plan("parallel={nproc: 4, strategy: hsdp}").out
    assert "replicate 2 x shard 2 x sequence 1" in new and f"fill the cache in {tmp_path / 'cache'}" in new
    assert "fit the autoencoder to step 2" in new and "train to step 6 in fp32, from seed 0" in new

    runs.train(tmp_path, clips, *options, "train.grad_accum=4")
    before = cluster.contents(tmp_path)
    later = plan("parallel.nproc=2", "train.steps=9").out
    assert "fit the autoencoder" not in later and f"from {runs.latest(tmp_path).folder}" in later
    assert "grad_accum: 2" in later and "micro-batches per update: 4" in later
    other = plan("model.dim=48")
    assert "Training would be refused" in other.err and "model.dim: 24 -> 48" in other.err
    assert cluster.contents(tmp_path) == before

    finished = runs.train(tmp_path, clips, *options, "optimizer.lr=1").err
    assert "optimizer.lr: 0.003 -> 1.0" in finished and "A new run_dir starts afresh" in finished


def test_ranks_that_share_a_sequence_have_one_data_rank():
    mesh = Mesh(replicate=2, shard=2, sequence=2)
    assert (mesh.data_size, [mesh.data_rank(rank) for rank in range(mesh.size)]) == (
        4,
        [0, 0, 1, 1, 2, 2, 3, 3],
    )


class Rows:
    __slots__ = ("count",)

    def __len__(self):
        return self.count

    def load(self, row, bucket, rng):
        return row


def test_an_adapted_plugin_stays_itself_through_copies_and_pickles():
    rows = Rows()
    rows.count = 3
    assert cineloom.Dataset.adapt(rows) is rows and isinstance(rows, Rows) and not hasattr(Rows, "name")
    for other in (copy.copy(rows), pickle.loads(pickle.dumps(rows))):
        other.count += 1
        assert (other.fingerprint(), rows.fingerprint()) == ("4 rows", "3 rows")


def test_defaults_hide_no_part_of_an_adapted_module():
    model = torch.nn.Module()
    model.vocabulary = torch.nn.Embedding(2, 2)
    assert isinstance(cineloom.Denoiser.adapt(model).vocabulary, torch.nn.Embedding)
    assert model.spatial_multiple == 1 and list(model.state_dict()) == ["vocabulary.weight"]
