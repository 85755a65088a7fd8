import shutil
from pathlib import Path

import pytest
from support import layouts, runs
from support.data import PLUGINS, Events, of_kind, verdicts, write_list, write_untidy

WATCHED = [PLUGINS, "task.type=Watched", "train.steps=8"]


def rejected(run_dir):
    lines = runs.json_lines(run_dir / "rejected.jsonl")
    return sorted((Path(line["path"]).name, line["reason"].partition(":")[0]) for line in lines)


@pytest.fixture(scope="module")
def untidy(tmp_path_factory):
    """A listing with bad files, their reasons, and a run on it with what it saw."""
    folder = tmp_path_factory.mktemp("untidy")
    (listing, bad), events = write_untidy(folder / "data"), Events(folder / "events")
    result = runs.train(folder / "run", listing, *WATCHED, "train.grad_accum=2", env=events.env)
    return listing, bad, folder / "run", result, events.take()


def test_training_finishes_names_each_bad_file_once_and_sees_no_blank_clip(untidy):
    _, bad, run_dir, result, events = untidy
    assert runs.saved_steps(run_dir) == [8]
    assert rejected(run_dir) == sorted(bad.items())
    assert [result.err.count(f"{name}: {reason}") for name, reason in bad.items()] == [1] * len(bad)
    assert not of_kind("blank", events)
    assert len(samples := of_kind("sample", events)) == 8 * (3 + 2)
    assert all("about clip" in sample for sample in samples)


def test_bad_files_are_named_once_over_ranks_and_resumes(tmp_path, untidy):
    listing, bad, reference, _, _ = untidy
    said = "".join(runs.train(tmp_path, listing, *WATCHED, f"train.steps={n}", ranks=2).err for n in (2, 8))
    assert rejected(tmp_path) == sorted(bad.items())
    assert [said.count(f"{name}: {reason}") for name, reason in bad.items()] == [1] * len(bad)
    assert runs.losses(tmp_path) == pytest.approx(runs.losses(reference), abs=1e-5)


def test_workers_and_findings_change_nothing_but_what_is_opened(tmp_path, untidy):
    listing, bad, reference, _, before = untidy
    events = Events(tmp_path / "events")
    env = events.env | {"XDG_CACHE_HOME": tmp_path / "home"}
    verdicts(listing, env=env)
    events.take()
    runs.train(tmp_path / "run", listing, *WATCHED, "train.grad_accum=2", "data.num_workers=2", env=env)
    runs.assert_same_state(tmp_path / "run", reference)
    assert rejected(tmp_path / "run") == rejected(reference)
    assert "page.mp4" in of_kind("open", before)
    assert not bad.keys() & of_kind("open", events.take())


def test_a_hanging_file_is_waited_for_once_and_replaced_like_any_other(tmp_path, untidy):
    listing, _, reference, _, _ = untidy
    files = [listing.with_name(line.partition("|")[0]) for line in listing.read_text().splitlines()]
    files[-1] = shutil.copy(files[0], tmp_path / "hanging.mp4")
    events, other = Events(tmp_path / "events"), write_list(tmp_path / "list.txt", files)
    runs.train(tmp_path / "run", other, *WATCHED, "train.grad_accum=2", "data.timeout=4", env=events.env)
    assert ("hanging.mp4", "timed out") in rejected(tmp_path / "run")
    assert of_kind("open", events.take()).count("hanging.mp4") == 1
    runs.assert_same_state(tmp_path / "run", reference)


def test_too_many_failures_stop_the_run(tmp_path, clips):
    listing = write_list(tmp_path / "list.txt", [clips / "clip00.mp4", *(f"{n}.mp4" for n in range(9))])
    result = runs.train(tmp_path / "run", listing, "train.steps=40", expect=2)
    assert "data.max_failure_rate" in result.err and "Traceback" not in result.err


def test_a_partial_download_does_not(tmp_path, clips):
    shutil.copy(clips / "clip00.mp4", tmp_path / "0.mp4")
    pairs = [(number, "a caption") for number in range(10)]
    (tmp_path / "OpenVid.csv").write_text(layouts.WRITERS["openvid"][1](pairs)["OpenVid.csv"])
    runs.train(tmp_path / "run", tmp_path / "OpenVid.csv", "train.steps=20")
    assert rejected(tmp_path / "run") == [(f"{number}.mp4", "missing") for number in range(1, 10)]


def test_a_bucket_that_nothing_fills_is_refused_before_any_model_is_built(tmp_path, clips):
    overrides = [
        "data.frame_lens=[1, 16]",
        "data.batch_sizes=1",
        "model.in_dim=5",
    ]  # building would refuse it
    result = runs.train(tmp_path / "run", clips, *overrides, expect=2)
    assert "12 too short" in result.err
    assert "it lasts 1 s, and 16 frames at 8 fps need more than 1.875 s" in result.err
    assert not (tmp_path / "run").exists()
