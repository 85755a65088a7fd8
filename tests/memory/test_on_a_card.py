"""Each saving on the pretend device: it leaves the run as it was, and the estimate knows what it saves."""

import re

import pytest
from support import jobs, pretend, runs
from support.wan import scaled_down

BASE = [
    "model={dim: 128, depth: 6, dropout: 0, patch_size: [1, 2, 2]}",
    "data={frame_lens: [4], sample_fps: [8], batch_sizes: 2}",
    "train={steps: 2, precision: bf16}",
    "lora.rank=4",
]
FULL = "train.activation_checkpointing=full"
SAVINGS = {
    "none": ["train.frozen_dtype=fp32"],
    "selective": ["train.activation_checkpointing=selective"],
    "full": [FULL],
    "chunks": [FULL, "train.feed_forward_chunks=4"],
    "blocks": ["train.offload_blocks=all"],
    "chunks of offloaded blocks": ["train.offload_blocks=all", "train.feed_forward_chunks=4"],
    "activations": ["train.offload_activations=true"],
    "int8": [FULL, "train.frozen_dtype=int8"],
    "every weight trained": ["lora=null"],
}


def estimate(*arguments):
    return float(re.search(r"peak +([\d.]+) GB", jobs.run("train", *arguments, "--dry-run").out)[1]) * 1e9


def test_each_saving_lowers_the_peak_as_estimated_and_the_exact_ones_change_no_bit(clips, tmp_path):
    results = {name: pretend.train(tmp_path / name, clips, *BASE, *keys) for name, keys in SAVINGS.items()}
    peaks = {name: result.peak_bytes for name, result in results.items()}
    planned = runs.train_arguments(tmp_path / "planned", clips, "device=cuda", *BASE)
    assert {name: estimate(*planned, *keys) for name, keys in SAVINGS.items()} == pytest.approx(
        peaks, rel=0.1
    )

    assert peaks["none"] > peaks["selective"] > peaks["full"]
    assert all(peaks[name] < peaks["full"] for name in ("chunks", "blocks", "activations", "int8"))
    assert results["blocks"].pinned_bytes > 6 * 2 * 12 * 128**2
    for name in ("selective", "full", "blocks", "activations"):
        runs.assert_same_state(tmp_path / name, tmp_path / "none")
    runs.assert_same_state(tmp_path / "chunks of offloaded blocks", tmp_path / "chunks")


def test_a_named_card_gets_a_plan_that_fits_it_and_a_resume_and_sampling_work_on_it(clips, tmp_path):
    card, run = 0.01, tmp_path / "run"
    common = [*BASE, f"train.memory_gb={card}", "preview={every: 2, count: 1}", "checkpoint.every=1"]
    first = pretend.train(run, clips, *common, memory_gb=card)
    assert re.search(r"Saving memory with .*train\.offload_blocks=\d", first.err)
    stored = runs.latest(run).config["train"]
    assert (stored["frozen_dtype"], stored["activation_checkpointing"]) == ("bf16", "full")

    start = f"resume={run}/checkpoints/step_00000001"
    pretend.train(tmp_path / "resumed", clips, *common, start, memory_gb=card)
    runs.assert_same_state(tmp_path / "resumed", run)
    other = runs.train_arguments(run, clips, "device=cuda", *common, "train.activation_checkpointing=none")
    assert "train.activation_checkpointing=auto" in jobs.run("train", *other, "--dry-run", expect=2).err

    sample = ["sample", run, "--prompt", "a", "device=cuda", "train.memory_gb=null", "--out"]
    assert "train.offload_blocks" in pretend.run(*sample, tmp_path / "small", memory_gb=0.006).err
    assert "train.offload_blocks" not in pretend.run(*sample, tmp_path / "large").err
    assert (tmp_path / "small/0000.mp4").read_bytes() == (tmp_path / "large/0000.mp4").read_bytes()


def test_wan_runs_with_every_saving_at_once_as_estimated(wan, clips, tmp_path):
    settings = scaled_down(tmp_path, clips, wan) | {
        "device": "cuda",
        "data": "{resolution: [64, 32], frame_lens: [5], sample_fps: [8], cache: false, num_workers: 0}",
        "embedder.max_length": 4,
        "log.report": False,
        "train": "{steps: 2, precision: bf16, frozen_dtype: nf4, feed_forward_chunks: 2, tile_size: 32, "
        "offload_blocks: 3, offload_activations: true, offload_encoders: true}",
    }
    arguments = ["--cfg", "wan_lora", *(f"{key}={value}" for key, value in settings.items())]
    estimated = estimate(*arguments)
    assert pretend.run("train", *arguments).peak_bytes == pytest.approx(estimated, rel=0.1)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_offloading_on_two_ranks_gives_the_updates_of_one(strategy, clips, tmp_path):
    common = ["lora.rank=2", "train.steps=2", "train.frozen_dtype=int8", "preview={every: 2, count: 1}"]
    offloading = ["train.offload_blocks=1", "train.offload_activations=true", f"parallel.strategy={strategy}"]
    assert pretend.train(tmp_path / "two", clips, *common, *offloading, ranks=2).pinned_bytes
    pretend.train(tmp_path / "one", clips, *common, "train.grad_accum=2")
    runs.assert_same_state(tmp_path / "two", tmp_path / "one", tolerance=1e-5)


def test_chunks_change_only_the_rounding(clips, tmp_path):
    for chunks in (1, 5):
        runs.train(tmp_path / str(chunks), clips, f"train.feed_forward_chunks={chunks}", FULL)
    runs.assert_same_state(tmp_path / "1", tmp_path / "5", tolerance=1e-5)


def test_measured_batches_and_many_prompts_stay_within_the_named_memory(clips, tmp_path):
    measuring = ["train.memory_gb=0.03", "data.batch_sizes=auto", "data.max_batch_size=16"]
    assert pretend.train(tmp_path / "run", clips, *BASE, *measuring).peak_bytes < 0.03e9
    sample = ["sample", tmp_path / "run", *["--prompt", "a"] * 8, "--steps", "1", "--out", tmp_path / "out"]
    assert pretend.run(*sample, "device=cuda", "train.memory_gb=0.008").peak_bytes < 0.008e9
