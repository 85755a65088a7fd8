import errno
import fcntl
import io
import json
import os
import pickle
import shutil

import pytest
import torch
from support import cluster, runs

from cineloom.engine.checkpoint.locate import open_stored
from cineloom.engine.checkpoint.stored import Checkpoint, checkpoint_folder, file_digest, files_in
from cineloom.engine.run_folder import lock_run


@pytest.fixture
def run_dir(tmp_path, unbroken):
    return shutil.copytree(unbroken, tmp_path / "run")


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_damaged_checkpoints_are_passed_over_with_a_warning_and_kept(run_dir, unbroken):
    flip_a_byte(checkpoint_folder(run_dir, 6) / "__1_0.distcp")
    (checkpoint_folder(run_dir, 5) / "__0_0.distcp").unlink()
    os.truncate(checkpoint_folder(run_dir, 4) / "manifest.json", 100)
    flip_a_byte(checkpoint_folder(run_dir, 3) / ".metadata")
    err = cluster.train(run_dir, cluster.EVERY_STEP, ranks=2).err
    for step, fault in {
        6: "__1_0.distcp does not",
        5: "__0_0.distcp is missing",
        4: "manifest",
        3: ".meta",
    }.items():
        assert f"warning: {checkpoint_folder(run_dir, step)} is damaged: {fault}" in err
    assert "Resuming from step 2" in err
    runs.assert_same_state(run_dir, unbroken)
    assert runs.metrics(run_dir) == runs.metrics(unbroken)
    assert len(list(run_dir.glob("checkpoints/set_aside_*"))) == 4


def test_a_run_without_a_whole_checkpoint_is_refused_and_not_started_afresh(run_dir):
    for path in run_dir.glob("checkpoints/*/state.pt"):
        flip_a_byte(path)
    before = cluster.contents(run_dir)
    assert "has no whole checkpoint" in cluster.train(run_dir, ranks=2, expect=2).err
    assert cluster.contents(run_dir) == before


@pytest.mark.parametrize(("ranks", "on"), [(1, 0), (2, 0), (2, 1)])
def test_a_full_disk_gives_a_clear_error_and_leaves_earlier_checkpoints_whole(tmp_path, ranks, on):
    cluster.train(tmp_path, "train.steps=2", "checkpoint.keep=1", ranks=ranks)
    before = cluster.contents(tmp_path / "checkpoints")
    limit = f"hooks=[{{type: Fault, kind: limit, step: 3, on_rank: {on}, size: 20000}}]"
    err = cluster.train(tmp_path, "checkpoint={every: 1, keep: 1}", limit, ranks=ranks, expect=1).err
    assert f"cannot write {checkpoint_folder(tmp_path, 3)}: File too large" in err and "Traceback" not in err
    assert cluster.contents(tmp_path / "checkpoints") == before
    cluster.train(tmp_path, ranks=ranks)
    assert [line["step"] for line in runs.metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_pruning_spares_the_best_checkpoint_and_a_resume_remembers_it(tmp_path):
    options = ["hooks=[{type: Scores, scores: [5, 2, 4, 3, 6, 7, 1, 8]}]", "eval.every=1"]
    options += ["checkpoint={every: 1, keep: 2, best: val_score}"]
    cluster.train(tmp_path, *options, "train.steps=3")
    cluster.train(tmp_path, *options, "train.steps=6")
    assert runs.saved_steps(tmp_path) == [2, 5, 6]
    assert open_stored(tmp_path).info["progress"]["step"] == 2
    assert runs.latest(tmp_path).state["task"] == runs.latest(tmp_path).state["hook Scores 1"] == {"calls": 6}
    cluster.train(tmp_path, *options, "train.steps=8")
    assert runs.saved_steps(tmp_path) == [7, 8]


def test_state_that_could_not_be_loaded_again_is_refused_before_training(tmp_path):
    err = cluster.train(tmp_path, "hooks=[{type: Scores, scores: [], as_numpy: true}]", expect=2).err
    assert "hook Scores 1: its state_dict() cannot be stored" in err


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", [".metadata", "state.pt", "__0_0.distcp"])
def test_a_checkpoint_with_code_in_it_is_refused_and_the_code_never_runs(tmp_path, run_dir, name):
    folder, payload = checkpoint_folder(run_dir, 6), Payload(tmp_path / "ran")
    torch.save(payload, packed := io.BytesIO())
    (folder / name).write_bytes(pickle.dumps(payload) if name == ".metadata" else packed.getvalue())
    if name.endswith("distcp"):
        index = pickle.loads((folder / ".metadata").read_bytes())
        for place in index.storage_data.values():
            place.relative_path, place.offset, place.length = name, 0, len(packed.getvalue())
        (folder / ".metadata").write_bytes(pickle.dumps(index))
    Checkpoint.seal(folder, {n: file_digest(folder / n) for n in files_in(folder) if n != "manifest.json"})
    assert "plain" in cluster.train(run_dir, expect=2).err
    assert not payload.path.exists()


def test_a_checkpoint_of_a_later_format_is_refused_and_not_passed_over(run_dir):
    path = checkpoint_folder(run_dir, 6) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    assert "has format version 2" in cluster.train(run_dir, expect=2).err


def test_a_resume_lists_what_changed(run_dir):
    err = cluster.train(run_dir, "train.steps=7", "optimizer.lr=0.5", "train.grad_accum=3").err
    assert "train.steps: 6 -> 7" in err and "optimizer.lr: 0.01 -> 0.5" in err
    assert "An update had 2 micro-batches and now has 3" in err
    assert runs.metrics(run_dir)[-1]["lr"] == pytest.approx(0.5 / 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.buffers=true", "model.buffers: false -> true"),
        ("optimizer={type: SGD}", 'optimizer.type: "AdamW" -> "SGD"'),
        ("resume=none", "already holds a run"),
    ],
)
def test_a_change_that_cannot_work_is_refused_and_the_folder_is_untouched(run_dir, change, message):
    before = cluster.contents(run_dir)
    assert message in cluster.train(run_dir, change, expect=2).err
    assert cluster.contents(run_dir) == before


def test_a_pretrained_encoder_may_move_but_not_change(tmp_path, clips):
    def train(weights, steps, **options):
        encoder = f"auto_encoder={{type: Patches, pretrained: {weights}}}"
        return runs.train(tmp_path / "run", clips, cluster.PLUGIN, encoder, f"train.steps={steps}", **options)

    shapes = {"down.weight": (4, 3, 1, 2, 2), "down.bias": 4, "up.weight": (4, 3, 1, 2, 2), "up.bias": 3}
    state = {name: torch.full(torch.empty(s).shape, 0.1) for name, s in shapes.items()} | {
        "scale": torch.ones(())
    }
    torch.save(state, tmp_path / "first.pt")
    train(tmp_path / "first.pt", 1)
    assert not (runs.latest(tmp_path / "run").folder / "frozen").exists()
    train((tmp_path / "first.pt").rename(tmp_path / "moved.pt"), 2)
    torch.save(state | {"up.bias": torch.zeros(3)}, tmp_path / "moved.pt")
    assert "moved.pt are not those that" in train(tmp_path / "moved.pt", 3, expect=2).err


def test_a_second_job_on_a_live_run_folder_is_refused(tmp_path, unbroken):
    hold = cluster.Hold(tmp_path, 2)
    first = cluster.start(tmp_path / "run", hold.override, ranks=2)
    pids = hold.reached(first, 2)
    assert f"in use by another job (process {pids[0]} " in cluster.train(tmp_path / "run", expect=2).err
    hold.release()
    assert first.wait().code == 0
    runs.assert_same_state(tmp_path / "run", unbroken)


def test_a_file_system_without_locks_costs_only_a_warning(tmp_path, monkeypatch, caplog):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    with lock_run(tmp_path):
        assert "without locks" in caplog.text
