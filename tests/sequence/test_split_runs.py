"""Runs whose clips are split, beside those of one rank."""

import re
import shutil
from functools import cache

import numpy as np
import pytest
from PIL import Image
from support import cluster, families, gradients, jobs, pretend, runs

from cineloom.engine.checkpoint.stored import list_checkpoints
from cineloom.engine.run_folder import preview_folder

COUNTING = [
    f"imports=[{cluster.HERE.parent / 'sequence' / 'counting_plugin.py'}]",
    "data={dataset: {type: Noise}, max_failure_rate: 1, batch_sizes: 2}",
    "auto_encoder={type: Telling}",
    "train.steps=4",
]
# 15 and 45 tokens, which neither 2 nor 4 ranks divide.
UNEVEN = ["data={resolution: [20, 12], frame_lens: [1, 3], batch_sizes: {1: 3, 3: 2}}", "model.num_heads=4"]


def split(strategy, ranks, degree, micro_batches=2):
    accumulation = micro_batches * degree // ranks
    return [f"parallel={{strategy: {strategy}, sequence: {degree}}}", f"train.grad_accum={accumulation}"]


@pytest.fixture(scope="module")
def alone(clips, tmp_path_factory):
    """One rank's run, with dropout, conditions, masks, an evaluation and previews; and its overrides."""
    folder = tmp_path_factory.mktemp("alone")
    (folder / "masks").mkdir()
    for number in range(0, 12, 2):
        mask = np.random.default_rng(number).integers(0, 256, (16, 16), np.uint8)
        Image.fromarray(mask).save(folder / f"masks/clip{number:02d}.png")
    options = gradients.shaken_start(folder, clips, *UNEVEN, "conditions=[first_frame, edges]")
    options += [gradients.SGD, "train.steps=3", cluster.EVERY_STEP, "task.p_keep_all=0.8"]
    options += [f"data.path={{path: {clips}, masks: {folder / 'masks'}}}", f"data.val_path={clips}"]
    options += ["eval={every: 3, max_samples: 2}", "preview={every: 3, count: 1}"]
    runs.train(folder / "run", clips, *options, "train.grad_accum=2")
    return folder / "run", options


@pytest.fixture(scope="module")
def on_four_ranks(alone, clips, tmp_path_factory):
    """That run again, once for each strategy."""
    more = {
        "ddp": "train.activation_checkpointing=selective",
        "fsdp": "train.activation_checkpointing=full",
        "hsdp": "data.cache=auto",
    }

    @cache
    def train(strategy, degree):
        folder = tmp_path_factory.mktemp(strategy)
        runs.train(folder, clips, *alone[1], *split(strategy, 4, degree), more[strategy], ranks=4)
        return folder

    return train


@pytest.mark.parametrize(("strategy", "degree"), [("ddp", 2), ("fsdp", 4), ("hsdp", 2)])
def test_updates_evaluations_and_previews_equal_one_ranks(strategy, degree, alone, on_four_ranks):
    folder, reference = on_four_ranks(strategy, degree), alone[0]
    gradients.assert_same(folder, reference, 1e-4)
    runs.assert_same_state(folder, reference, 1e-5)
    assert runs.metrics(folder)[-1] == pytest.approx(runs.metrics(reference)[-1], rel=1e-4)
    assert runs.latest(folder).config["parallel"]["sequence"] == degree
    sheets = [
        np.asarray(Image.open(preview_folder(run, 3) / "sheet.png"), int) for run in (folder, reference)
    ]
    assert np.abs(sheets[0] - sheets[1]).max() <= 1


def test_a_run_continues_under_other_degrees_with_the_same_update(alone, on_four_ranks, clips, tmp_path):
    reference, options = alone
    options = [*options, "preview.every=0", "eval.every=0"]
    shutil.copytree(on_four_ranks("fsdp", 4), tmp_path, dirs_exist_ok=True)
    for later in list_checkpoints(tmp_path)[:-1]:
        shutil.rmtree(later)
    runs.train(tmp_path, clips, *options, "train.steps=2", ranks=2)
    assert runs.saved_steps(tmp_path) == [1, 2] and runs.latest(tmp_path).config["parallel"]["sequence"] == 2
    runs.train(tmp_path, clips, *options)
    gradients.assert_same(tmp_path, reference, 1e-4)
    runs.assert_same_state(tmp_path, reference, 1e-5)


@pytest.fixture(scope="module")
def counted(clips, tmp_path_factory):
    """The folder of an unbroken run at degree 2, and what it printed."""
    folder = tmp_path_factory.mktemp("counted")
    return folder, runs.train(folder, clips, *COUNTING, "parallel.sequence=2", ranks=2).out


def test_each_sample_is_read_encoded_and_counted_once(counted, tmp_path, clips):
    (folder, two), one = counted, runs.train(tmp_path, clips, *COUNTING).out
    assert [two.count(word) for word in ("read", "encoded")] == [one.count("read"), 8]
    for line in runs.json_lines(folder / "metrics.jsonl"):
        assert line["samples_per_s"] * line["step_s"] == pytest.approx(2, rel=1e-3)
    assert runs.losses(folder) == pytest.approx(runs.losses(tmp_path), rel=1e-4)
    rejected = [
        sorted(line["path"] for line in runs.json_lines(run / "rejected.jsonl")) for run in (tmp_path, folder)
    ]
    assert rejected[0] == rejected[1] != []


def test_when_one_rank_cannot_read_the_group_saves_and_resumes_bit_for_bit(counted, tmp_path, clips):
    options = [*COUNTING, "parallel.sequence=2"]
    ended = runs.train(tmp_path, clips, *options, "data.dataset.loads=2", ranks=2, expect=1)
    assert "the disk has gone" in ended.err and 'counting_plugin.py", line' in ended.err
    assert runs.saved_steps(tmp_path) == [3]  # so rank 0 now reads what was rank 1's
    runs.train(tmp_path, clips, *options, ranks=2)
    runs.assert_same_state(tmp_path, counted[0])


def test_the_fit_and_measured_batch_sizes_work_on_a_split_mesh(tmp_path, clips):
    options = [
        cluster.PLUGIN,
        "auto_encoder={type: Patches, fit_steps: 2}",
        "train.steps=2",
        "data.cache=auto",
    ]
    options += ["data={batch_sizes: auto, max_batch_size: 1}"]
    runs.train(tmp_path / "one", clips, *options, "data.batch_sizes=1")
    runs.train(tmp_path / "two", clips, *options, "parallel.sequence=2", ranks=2)
    runs.assert_same_state(tmp_path / "two/auto_encoder", tmp_path / "one/auto_encoder", 1e-6)
    runs.assert_same_state(tmp_path / "two", tmp_path / "one", 1e-5)


def test_a_lora_of_a_published_model_is_split_with_its_first_frames(tmp_path, clips):
    more = {"lora": "{rank: 2, dropout: 0.2}", "task.p_first_frame": 1, "embedder.max_length": 8}
    source = families.write("ltx", tmp_path / "ltx")
    for ranks, strategy in ((1, "ddp"), (2, "fsdp")):
        arguments = families.arguments(tmp_path / strategy, clips, source, **more)
        jobs.run("train", *arguments, gradients.SGD, *split(strategy, ranks, ranks, 1), ranks=ranks)
    gradients.assert_same(tmp_path / "fsdp", tmp_path / "ddp", 1e-4)


def test_cards_that_offload_split_a_clip_without_waiting_and_within_the_estimate(tmp_path, clips):
    options = ["model={dim: 32, patch_size: [1, 1, 1]}", "data={frame_lens: [2], sample_fps: [8]}"]
    options += ["train={steps: 2, precision: bf16, memory_gb: 1, offload_activations: true}"]
    result = pretend.train(tmp_path, clips, *options, "data.batch_sizes=1", "parallel.sequence=2", ranks=2)
    estimate = float(re.search(r"estimated peak is ([\d.]+) MB", result.err)[1])
    assert estimate * 1e6 == pytest.approx(result.peak_bytes, rel=0.1)
