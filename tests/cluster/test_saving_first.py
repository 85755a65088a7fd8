"""A run whose weights are sound saves before a failure stops it."""

import shutil
from functools import cache

import pytest
from support import cluster, jobs, runs

FAILING = [
    f"imports=[{cluster.HERE / 'failing_plugin.py'}]",
    "data.dataset.type=FailingPoints",
    "task={type: FailingLoss}",
    "hooks=[FailingHook, Counting]",
    "model.buffers=true",
    "checkpoint={every: 2, keep: 1}",
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @cache
    def train(ranks, strategy):
        run_dir = tmp_path_factory.mktemp("reference")
        cluster.train(run_dir, *FAILING, f"parallel.strategy={strategy}", ranks=ranks, env={"CUE": "none"})
        return run_dir

    return train


@pytest.mark.parametrize(
    ("cue", "ranks", "strategy"),
    [
        ("data 0", 1, "ddp"),
        ("loss 0", 1, "ddp"),
        ("hook 0", 1, "ddp"),
        ("data 1", 2, "fsdp"),
        ("hook 0", 2, "fsdp"),
        ("loss 0 1", 2, "fsdp"),
        ("loss 1", 2, "ddp"),
    ],
)
def test_a_failure_loses_no_step_and_the_run_goes_on_as_if_unbroken(
    tmp_path, reference, cue, ranks, strategy
):
    (tmp_path / "cue").write_text(cue)
    run_dir, options = tmp_path / "run", [*FAILING, f"parallel.strategy={strategy}"]
    result = cluster.train(run_dir, *options, ranks=ranks, env={"CUE": tmp_path / "cue"}, expect=1)
    assert "own words" in result.err and "Saved step 3 before stopping" in result.err
    assert runs.saved_steps(run_dir) == [2, 3]

    cluster.train(run_dir, *options, ranks=ranks, env={"CUE": "none"})
    runs.assert_same_state(run_dir, unbroken := reference(ranks, strategy))
    assert runs.metrics(run_dir) == runs.metrics(unbroken)
    assert runs.latest(run_dir).state["hook Counting 1"] == {"calls": 6}


def test_no_hook_is_told_twice_of_one_save(tmp_path):
    (tmp_path / "cue").write_text("save 0")
    result = cluster.train(
        tmp_path, *FAILING, "hooks=[Counting, FailingHook]", env={"CUE": tmp_path / "cue"}, expect=1
    )
    assert "Saved step 4 before stopping" in result.err and "failed too" not in result.err


def test_a_hook_that_fails_on_one_rank_of_a_sequence_group_loses_no_step(tmp_path, clips):
    options = [cluster.PLUGIN, "hooks=[{type: Fault, kind: raise, step: 3}]", "parallel.sequence=2"]
    assert "the hook's own words" in runs.train(tmp_path, clips, *options, ranks=2, expect=1).err
    assert runs.saved_steps(tmp_path) == [3]


def test_a_data_folder_that_vanishes_loses_no_step(tmp_path, clips):
    data, hold = shutil.copytree(clips, tmp_path / "data"), cluster.Hold(tmp_path, 3)
    options = [cluster.PLUGIN, hold.override, "checkpoint.every=0", "train.steps=40", "data.num_workers=1"]
    job = jobs.start(
        "train", *runs.train_arguments(tmp_path / "run", data, *options), ranks=2, decoders=False
    )
    hold.reached(job, 2)
    shutil.rmtree(data)
    hold.release()
    result = job.wait()
    assert (
        result.code == 1 and "no sample can be read any more" in result.err and "Traceback" not in result.err
    )
    assert runs.saved_steps(tmp_path / "run") == [len(runs.losses(tmp_path / "run"))] >= [3]


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    options = ["optimizer={type: SGD, lr: 1.0e+38}", "task.gain=1000", "train.clip_norm=null"]
    result = cluster.train(tmp_path, *options, "checkpoint.every=0", "train.max_skipped=1", expect=1)
    assert "not finite" in result.err and len(runs.losses(tmp_path)) == 1 and not runs.saved_steps(tmp_path)
