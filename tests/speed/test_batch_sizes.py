import pytest
import yaml
from support import jobs, runs

from cineloom.engine.profiling import batch_sizes

AUTO = ["data.batch_sizes=auto", "data.max_batch_size=3"]


class Machine:
    """Stands in for the trial passes, with a known time and memory for each frame count."""

    def __init__(self, seconds, room, fixed=0.01):
        self.frame_counts, self._seconds, self.room, self._fixed = list(seconds), seconds, room, fixed

    def memory(self, frames, size):
        assert size == 1 or 100 + 10 * frames * size <= self.room, "out of memory"
        return 100 + 10 * frames * size

    def times(self, sizes, rounds):
        return {frames: self._fixed + self._seconds[frames] * size for frames, size in sizes.items()}


def choose(machine, cap=256):
    return {int(frames): size for frames, size in batch_sizes.choose_batch_sizes(machine, cap).items()}


@pytest.mark.parametrize(
    ("room", "cap", "expected"),
    [
        (1400, 256, {1: 128, 16: 8, 32: 4}),  # memory sets the limit
        (10**9, 64, {1: 64, 16: 4, 32: 2}),  # the cap does
        (10**9, 10**4, {1: 992, 16: 62, 32: 31}),  # two seconds do
    ],
)
def test_the_sizes_are_the_largest_that_fit_and_take_equal_time(room, cap, expected):
    assert choose(Machine({1: 0.002, 16: 0.032, 32: 0.064}, room), cap) == expected


def test_cheap_frames_that_fill_the_memory_hold_the_clips_back():
    machine = Machine({1: 0.001, 16: 0.04}, room=1400)
    sizes = choose(machine)
    assert sizes == {1: 120, 16: 3}


def test_a_sample_that_may_not_fit_is_named(caplog):
    assert choose(Machine({1: 0.01, 16: 0.16}, room=200))[16] == 1
    assert "One sample of 16 frames may not fit" in caplog.text


def stored_sizes(run):
    return yaml.safe_load((run / "config.yaml").read_text())["data"]["batch_sizes"]


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), ("hsdp", 4)])
def test_measuring_leaves_the_run_as_it_is_with_those_sizes_given(strategy, ranks, clips, tmp_path):
    common = ["train.steps=2", f"parallel.strategy={strategy}", f"data.cache={ranks == 2}"]
    runs.train(tmp_path / "auto", clips, *common, *AUTO, ranks=ranks)
    sizes = stored_sizes(tmp_path / "auto")
    assert sizes.keys() == {"1", "4"}
    assert all(1 <= size <= 3 for size in sizes.values())
    runs.train(tmp_path / "given", clips, *common, f"data.batch_sizes={sizes}", ranks=ranks)
    runs.assert_same_state(tmp_path / "auto", tmp_path / "given")


def test_a_resume_keeps_the_sizes_and_never_measures(clips, tmp_path):
    runs.train(tmp_path, clips, "train.steps=2")
    result = runs.train(tmp_path, clips, "train.steps=3", *AUTO)
    assert "Measuring" not in result.err
    assert stored_sizes(tmp_path) == {"1": 3, "4": 2}
    result = runs.train(tmp_path, clips, "train.steps=4", "data.frame_lens=[1,2]", *AUTO, expect=2)
    assert "has no size for 2 frames" in result.err


def test_a_text_task_is_measured_too(tmp_path):
    jobs.run(
        "train",
        "--cfg",
        "inflection",
        f"run_dir={tmp_path}",
        "train.steps=1",
        "eval.every=0",
        "checkpoint.best=null",
        *AUTO,
    )
    assert stored_sizes(tmp_path) == {"1": 3}


def test_the_dry_run_and_check_take_auto(clips):
    assert "batch measured at the start" in jobs.run("train", "--cfg", runs.TINY, "--dry-run", *AUTO).out
    sheet = clips.parent / "auto_sheet.png"
    assert "batches that training measures" in jobs.run("check", clips, "--sheet", sheet, *AUTO).out
