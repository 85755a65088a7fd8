"""`train.memory_gb`: what the plan picks, what it keeps, and what it refuses."""

import re

import pytest
from support import jobs, runs

import cineloom
from cineloom.utils.config import load_config
from cineloom.utils.errors import UserError

# Its activations are far larger than its weights.
LONG = ["model.depth=6", "model.dropout=0", "data.batch_sizes=64"]


def plan(*arguments, **options):
    result = jobs.run("train", *arguments, "--dry-run", **options)
    chosen = dict(re.findall(r"train\.(\w+)=(\w+)", "".join(re.findall(r"^  with .*", result.out, re.M))))
    return float(re.search(r"peak +([\d.]+) GB", result.out)[1]), chosen, result


def tiny_plan(tmp_path, *overrides, **options):
    return plan(*runs.train_arguments(tmp_path, tmp_path, "device=cuda", *LONG, *overrides), **options)


def test_a_lora_of_wan_14b_fits_a_16_gb_card_and_48_gb_of_host_memory_without_loss():
    peak, chosen, result = plan("--cfg", "wan_14b_lora", "train.memory_gb=16")
    assert "parameters: 14393349184\n" in result.out
    assert "81 frames at 16 fps, 832x480" in result.out
    assert "without" not in result.out.partition("Memory estimate")[2]
    assert peak < 16
    assert float(re.search(r"([\d.]+) GB on the host", result.out)[1]) < 48
    assert chosen["frozen_dtype"] == "bf16"
    assert "tile_size" not in chosen


def test_full_fine_tuning_of_wan_14b_fits_eight_cards_of_80_gb():
    cluster = ["parallel.nproc=8", "parallel.strategy=fsdp", "ema.decay=0.999"]
    peak, chosen, _ = plan("--cfg", "wan_14b_lora", "lora=null", "train.memory_gb=80", *cluster)
    assert 14.2e9 * 20 / 8 / 1e9 < peak < 80
    assert chosen == {"activation_checkpointing": "full", "offload_encoders": "true"}


def test_savings_come_one_by_one_as_the_card_shrinks_and_each_plan_fits(tmp_path):
    peak, chosen, _ = tiny_plan(tmp_path)
    assert chosen == {}
    assert tiny_plan(tmp_path, f"train.memory_gb={peak * 1.1}")[1] == {}
    for expected in ("selective", "full"):
        limit = peak * 0.75
        peak, chosen, _ = tiny_plan(tmp_path, f"train.memory_gb={limit}")
        assert peak < limit
        assert chosen["activation_checkpointing"] == expected


def test_a_key_that_the_user_set_wins_and_the_refusal_names_it(tmp_path):
    limit = f"train.memory_gb={tiny_plan(tmp_path)[0] / 2}"
    *_, result = tiny_plan(tmp_path, limit, "train.activation_checkpointing=none", expect=2)
    assert re.search(r"Training needs about .* of activations.*train\.memory_gb leaves", result.err)
    assert "train.activation_checkpointing=auto" in result.err
    assert "data.batch_sizes" in result.err


def test_a_base_is_quantised_only_when_offloading_does_not_suffice(tmp_path):
    heavy = [
        "model={dim: 512, num_heads: 4, depth: 8}",
        "data.batch_sizes=1",
        "lora.rank=1",
        "train.precision=bf16",
    ]
    peak, chosen, _ = tiny_plan(tmp_path, *heavy)
    assert chosen == {"frozen_dtype": "bf16"}
    limit = f"train.memory_gb={0.75 * peak}"
    chosen = tiny_plan(tmp_path, *heavy, limit)[1]
    assert chosen["frozen_dtype"] == "bf16"
    fewer = f"train.offload_blocks={int(chosen['offload_blocks']) - 1}"
    assert tiny_plan(tmp_path, *heavy, limit, fewer)[1]["frozen_dtype"] == "int8"


@pytest.mark.parametrize("size", ["data.resolution=[8192,8192]", "data.batch_sizes=10000000"])
def test_a_job_that_the_machine_cannot_hold_is_refused_before_anything_is_written(size, clips, tmp_path):
    result = jobs.run(
        "train", "--cfg", "t2v", f"run_dir={tmp_path}/run", f"data.path={clips}", size, expect=2
    )
    assert re.search(r"needs about [\d,.]+ GB .* the machine leaves", result.err)
    assert not list(tmp_path.rglob("*.yaml"))


def test_a_clip_that_the_machine_cannot_hold_is_refused(clips, tmp_path):
    runs.train(tmp_path / "run", clips, "train.steps=1")
    arguments = ["--prompt", "a", "--size", "100000x100000", "--out", tmp_path / "out"]
    assert "Sampling needs about" in jobs.run("sample", tmp_path / "run", *arguments, expect=2).err
    pipeline = cineloom.load(tmp_path / "run")
    with pytest.raises(UserError, match=r"100000x100000 needs about"):
        pipeline.generate("a", size=(100_000, 100_000))
    assert pipeline.generate("a").shape == (1, 4, 16, 16, 3)


def test_offloading_needs_full_recomputation():
    with pytest.raises(UserError, match=r"offload_blocks: needs train\.activation_checkpointing=full"):
        load_config("t2v", ["train.offload_blocks=2", "train.activation_checkpointing=selective"])
    assert load_config("t2v", ["train.offload_blocks=true"]).train.offload_blocks == "all"


def test_chunks_are_refused_where_dropout_would_change_the_run(clips, tmp_path):
    settings = ["lora={dropout: 0.1, targets: feed_forward}", "train.feed_forward_chunks=2"]
    assert "without dropout" in runs.train(tmp_path, clips, *settings, expect=2).err
