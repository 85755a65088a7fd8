from pathlib import Path

import pytest
from support import cluster, gradients, runs

PLUGINS = f"imports=[{cluster.HERE / 'cluster_plugin.py'}, {Path(__file__).with_name('sharding_plugin.py')}]"
BLOCK = 4 * 256 * 256 * 4  # the bytes of the matrices in each of `Heavy`'s eight blocks


def train(run_dir, strategy, ranks, *options, **named):
    shared = [PLUGINS, gradients.SGD, "train.steps=1", f"train.grad_accum={4 // ranks}"]
    return cluster.train(run_dir, *shared, f"parallel.strategy={strategy}", *options, ranks=ranks, **named)


def probe(run_dir, strategy="ddp", ranks=1):
    options = ["model.type=Mixed", "task.type=Probing", "hooks=[{type: Alone}]", "train.precision=bf16"]
    train(run_dir, strategy, ranks, *options, "eval.every=1")
    return runs.metrics(run_dir)[0]


def weigh(run_dir, strategy, ranks, *options):
    train(
        run_dir, strategy, ranks, "model.type=Heavy", "hooks=[{type: Weighing}]", "ema.warmup=false", *options
    )
    return runs.metrics(run_dir)[0]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return probe(tmp_path_factory.mktemp("one"))


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), ("fsdp", 2), ("hsdp", 4)])
def test_a_task_may_work_unequally_use_collectives_and_read_weights(tmp_path, one_rank, strategy, ranks):
    assert one_rank["val_total"] / 3 != one_rank["val_exact"] != one_rank["val_changed"]
    assert probe(tmp_path, strategy, ranks) == pytest.approx(one_rank, rel=1e-5)


def test_a_rank_that_fails_in_an_evaluation_ends_the_job_while_another_waits_for_its_shards(tmp_path):
    options = ["model.type=Mixed", "task={type: Probing, fails: true}", "eval.every=1"]
    result = train(tmp_path, "fsdp", 2, *options, "parallel.timeout=3600", expect=1)
    assert "the task's own words" in result.err


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("base")
    return run_dir, weigh(run_dir, "fsdp", 2)


def test_a_sharded_model_is_whole_one_block_at_a_time_with_its_averaged_weights(tmp_path, base):
    found, unaveraged = base[1], weigh(tmp_path, "ddp", 1, "ema.decay=0")
    assert BLOCK < found["added"] < 1.1 * BLOCK and found["left"] < BLOCK / 100
    assert found["loss"] == pytest.approx(unaveraged["loss"])
    assert found["output"] != pytest.approx(unaveraged["output"], rel=1e-3)


def test_a_loras_base_is_neither_copied_nor_broadcast(tmp_path, base):
    lora = ["lora.rank=1", f"init_from={base[0]}"]
    one, ddp, fsdp = (
        weigh(tmp_path / f"{strategy}{ranks}", strategy, ranks, *lora)
        for strategy, ranks in [("ddp", 1), ("ddp", 2), ("fsdp", 2)]
    )
    assert max(one["added"], ddp["added"]) < BLOCK / 20 and fsdp["added"] < 1.1 * BLOCK
    assert 0 < ddp["broadcast"] < BLOCK / 10  # the adapters
    assert [ddp["output"], fsdp["output"]] == pytest.approx([one["output"]] * 2, rel=1e-5)
