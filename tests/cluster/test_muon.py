"""Muon on several ranks, and on the pretend device."""

import re
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import cluster, jobs, pages, pretend, runs
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from cineloom.engine.checkpoint.stored import checkpoint_folder
from cineloom.engine.distributed import matrices
from cineloom.engine.distributed.mesh import Mesh
from cineloom.engine.distributed.shards import whole
from cineloom.engine.distributed.world import World

FILES = [cluster.HERE / "cluster_plugin.py", cluster.HERE / "network_plugins.py"]
PLUGINS = f"imports=[{', '.join(map(str, [*FILES, Path(__file__).with_name('sharding_plugin.py')]))}]"
MUON = "optimizer={type: Muon, lr: 3e-3, eps: 1e-4, weight_decay: 0.1}"
SHAPES = [(7, 7)] * 6 + [(2, 9), (9, 2), (5, 3, 2, 2), (1, 4), (13, 4), (8, 8)]


def share_on_each_mesh(_):
    """Every value of the result depends on the whole matrix and on its own place."""
    dist.init_process_group("gloo")
    world = World(torch.device("cpu"), dist.get_rank(), dist.get_world_size())
    for layout, collectives in {Mesh(4): 1, Mesh(1, 4): 2, Mesh(2, 2): 3}.items():
        mesh = layout.connect(world)
        for shapes, most in [(SHAPES, matrices.ROUND), (SHAPES, 60), (SHAPES[6:7], 60)]:
            torch.manual_seed(0)
            originals, seen = [torch.randn(shape) for shape in shapes], []
            tensors = [t.clone() for t in originals]
            if layout.shards > 1:
                placements = [Replicate(), Shard(0)][-mesh.ndim :]
                tensors = [distribute_tensor(t, mesh, placements, src_data_rank=None) for t in tensors]

            def function(stack, seen=seen):
                seen.extend([stack.shape[1:]] * len(stack))
                return stack.flip(1, 2) * stack.amax((1, 2), keepdim=True)

            with (
                mock.patch.object(matrices, "ROUND", most),
                mock.patch.object(matrices, "dist", wraps=dist) as calls,
            ):
                shared = matrices.SharedMatrices(tensors, mesh)
                shared.transform(function, {tensor: tensor for tensor in tensors})
            assert len(calls.method_calls) == collectives * len(shared.batches)
            assert (len(shared.batches) > 1) == (most == 60 and len(shapes) > 1)
            for tensor, original in zip(tensors, originals, strict=True):
                assert torch.equal(whole(tensor).flatten(), original.flatten().flip(0) * original.max())
            done = world.gather(seen)
            assert Counter(s for own in done for s in own) == Counter(t.flatten(1).shape for t in originals)
            assert len(shapes) == 1 or all(done)
    dist.destroy_process_group()
    return 0


def test_each_matrix_is_worked_on_whole_by_one_rank_and_all_ranks_get_the_same_bits():
    jobs.run(main=share_on_each_mesh, ranks=4)


def train(run_dir, strategy, ranks, *options, optimizer=MUON, **more):
    shared = [
        PLUGINS,
        "model.type=Ragged",
        optimizer,
        "optimizer.lr_factors={'2': 0.5}",
        "checkpoint.every=3",
    ]
    shared += [f"train.grad_accum={6 // ranks}", f"parallel.strategy={strategy}"]
    return cluster.train(run_dir, *shared, *options, ranks=ranks, **more)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("alone")
    assert "48,964 in 3 hidden matrices and 3,672 elsewhere" in train(run_dir, "ddp", 1).err
    return run_dir


def test_three_shards_equal_one_rank_and_resume_exactly(tmp_path, alone):
    train(tmp_path / "whole", "fsdp", 3)
    runs.assert_same_state(tmp_path / "whole", alone, 1e-5)
    resume = f"resume={checkpoint_folder(tmp_path / 'whole', 3)}"
    train(tmp_path / "resumed", "fsdp", 3, resume)
    runs.assert_same_state(tmp_path / "resumed", tmp_path / "whole")
    train(tmp_path / "replicated", "ddp", 2, resume)
    runs.assert_same_state(tmp_path / "replicated", alone, 1e-5)


def test_a_resume_keeps_the_type(tmp_path, alone):
    options = [f"resume={checkpoint_folder(alone, 3)}", "optimizer.type=AdamW"]
    assert 'optimizer.type: "Muon" -> "AdamW"' in train(tmp_path, "ddp", 1, *options, expect=2).err


def test_an_update_that_overflows_leaves_no_trace_in_the_momentum(tmp_path):
    options = ["train={precision: fp16, steps: 2}", "task.gain=16"]
    train(tmp_path, "ddp", 1, *options)
    assert "overflowed in float16" in (tmp_path / "log.txt").read_text()
    assert all(tensor.isfinite().all() for tensor in runs.tensors(tmp_path).values())


def test_several_networks_with_unused_blocks(tmp_path):
    options = ["model.type=Skipping", "task.type=Irregular", "train.steps=3"]
    train(tmp_path / "one", "ddp", 1, *options)
    train(tmp_path / "two", "fsdp", 2, *options)
    runs.assert_same_state(tmp_path / "two", tmp_path / "one", 1e-5)
    assert sum(key.endswith("momentum_buffer") for key in runs.tensors(tmp_path / "two")) == 2 * 2


def test_a_transformer_from_its_zero_gates_is_the_same_on_split_clips(clips, tmp_path):
    runs.train(tmp_path / "one", clips, MUON)
    runs.train(tmp_path / "two", clips, MUON, "parallel={strategy: fsdp, sequence: 2}", ranks=2)
    runs.assert_same_state(tmp_path / "two", tmp_path / "one", 1e-4)


@pytest.mark.parametrize(("precision", "strategy"), [("bf16", "ddp"), ("fp32", "fsdp")])
def test_the_estimate_has_its_state_and_its_work(clips, tmp_path, precision, strategy):
    options = [MUON, "model={dim: 96, depth: 8}", f"train={{steps: 2, precision: {precision}}}"]
    options += [f"parallel.strategy={strategy}", "data={frame_lens: [1], sample_fps: [8], batch_sizes: 1}"]
    arguments = ["train", *runs.train_arguments(tmp_path, clips, "device=cuda", *options)]
    plan = jobs.run(*arguments, "parallel.nproc=2", "--dry-run").out
    assert "the optimizer at work" in plan
    estimate = float(re.search(r"peak +([\d.]+) GB", plan)[1]) * 1e9
    assert estimate == pytest.approx(pretend.run(*arguments, ranks=2).peak_bytes, rel=0.05)
    assert " in 88 hidden matrices" in plan


def test_the_documented_plugin_shares_its_work_too(tmp_path):
    plugin = pages.write_examples(tmp_path, "optimizers.md") / "polar.py"
    options = [PLUGINS.replace("]", f", {plugin}]"), "train.steps=2"]
    train(tmp_path / "one", "ddp", 1, *options, optimizer="optimizer.type=Polar")
    train(tmp_path / "two", "fsdp", 2, *options, optimizer="optimizer.type=Polar")
    runs.assert_same_state(tmp_path / "two", tmp_path / "one", 1e-5)
