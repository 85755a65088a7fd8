"""Runs with `checkpoint.mirror`, against a real S3 server."""

import json
import shutil
import threading

import pytest
from support import cluster, jobs, runs
from support.s3 import SECRET

from cineloom import load
from cineloom.engine.mirror import lease
from cineloom.engine.mirror.mirror import sealed_checkpoints
from cineloom.engine.mirror.records import Records
from cineloom.utils.errors import RunError, UserError
from cineloom.utils.storage.remote import Remote

FITTED = [cluster.PLUGIN, "auto_encoder={type: Patches, fit_steps: 4}", "data.cache=auto"]
LONGER = [*FITTED, "train.steps=8", "checkpoint={every: 2, keep: 2}", "parallel.strategy=fsdp"]


def sealed(url):
    return [int(name.removeprefix("step_")) for name in reversed(sealed_checkpoints(Remote(url)))]


def start_machines(folders, clips, *overrides):
    """A rank for each folder, as on machines that share none."""
    size, port, started = len(folders), jobs.free_port(), []
    for rank, folder in enumerate(folders):
        env = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        arguments = runs.train_arguments(folder, clips, *overrides)
        started.append(jobs.start("train", *arguments, env=env, decoders=False))
    return started


def finish(machines, expect=0):
    results = [machine.wait() for machine in machines]
    assert [result.code for result in results] == [expect] * len(results), [r.err for r in results]
    return results


def fetched(s3, url, folder):
    s3.fs.get(url + "/", str(folder), recursive=True)
    return folder


class Stall:
    """Holds the upload whose path has `part`, and then refuses it."""

    def __init__(self, s3, part):
        self.reached, self.over, self._part = threading.Event(), threading.Event(), part
        s3.fault = self

    def __call__(self, method, path):
        if method == "PUT" and self._part in path and not self.over.is_set():
            self.reached.set()
            self.over.wait(jobs.TIMEOUT)
            return 503
        return None

    def kill(self, machines):
        machines[0].wait_until(self.reached.is_set)
        for machine in machines:
            machine.kill()
        self.over.set()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, clips):
    run_dir = tmp_path_factory.mktemp("unbroken")
    runs.train(run_dir, clips, *LONGER, ranks=2)
    return run_dir


def test_machines_are_killed_in_mid_upload_lose_their_disks_and_end_as_if_unbroken(
    s3, tmp_path, clips, unbroken
):
    url, folders = f"{s3.bucket()}/run", [tmp_path / "a", tmp_path / "b"]
    options = [*LONGER, f"checkpoint.mirror={url}"]
    for part, left in (("run/checkpoints/step_00000002/__1_0", []), ("step_00000006/__1_0", [2, 4])):
        Stall(s3, part).kill(start_machines(folders, clips, *options))
        assert sealed(url) == left
        for folder in folders:
            shutil.rmtree(folder)
    s3.requests.clear()
    assert "Resuming from step 4" in finish(start_machines(folders, clips, *options))[0].err
    assert not [
        path for method, path in s3.requests if method == "PUT" and "/auto_encoder/checkpoints" in path
    ]

    assert sealed(url) == [6, 8]
    copy = fetched(s3, url, tmp_path / "copy")
    for part in (".", "auto_encoder"):
        runs.assert_same_state(copy / part, unbroken / part)
        assert runs.metrics(copy / part) == runs.metrics(folders[0] / part) == runs.metrics(unbroken / part)
    assert [path.name for path in (folders[1] / "checkpoints/step_00000008").glob("__*")] == ["__1_0.distcp"]
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]

    expected = load(unbroken).model.state_dict()
    for place in (url, f"{url}/checkpoints/step_00000008", *folders):  # which have only their own parts
        assert all(tensor.equal(expected[name]) for name, tensor in load(place).model.state_dict().items())


def test_what_was_saved_and_not_yet_sealed_is_not_lost_while_the_disks_are_kept(
    s3, tmp_path, clips, unbroken
):
    url, folders = f"{s3.bucket()}/run", [tmp_path / "a", tmp_path / "b"]
    options = [*LONGER, f"checkpoint.mirror={url}"]
    stall, machines = (
        Stall(s3, "run/checkpoints/step_00000004/__1_0"),
        start_machines(folders, clips, *options),
    )
    machines[0].wait_until(lambda: all(6 in runs.saved_steps(folder) for folder in folders))
    stall.kill(machines)
    assert sealed(url) == [2]
    error = finish(start_machines(folders[::-1], clips, *options))[0].err  # rank 0 is on the other machine
    assert "Uploading step_00000006" in error and "Resuming from step 2" not in error
    runs.assert_same_state(copy := fetched(s3, url, tmp_path / "copy"), unbroken)
    assert runs.metrics(copy) == runs.metrics(unbroken)

    shutil.rmtree(folders[1])  # the one with the metrics
    finish(start_machines([folders[0], tmp_path / "c"], clips, *options, "train.steps=9"))
    assert runs.metrics(fetched(s3, url, tmp_path / "later"))[:8] == runs.metrics(unbroken)


def test_machines_without_a_common_folder_or_a_mirror_are_refused_at_the_start(tmp_path, clips):
    error = finish(start_machines([tmp_path / "a", tmp_path / "b"], clips), expect=2)[0].err
    assert "rank 1 cannot see the folder of rank 0" in error and "checkpoint.mirror" in error
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_training_goes_on_while_the_server_is_away_and_a_second_job_is_refused(s3, tmp_path):
    url, hold = f"{s3.bucket()}/run", cluster.Hold(tmp_path, 1)
    options = [f"checkpoint={{every: 3, mirror: '{url}'}}"]
    job = cluster.start(tmp_path / "run", *options, hold.override)
    hold.reached(job, 1)
    assert "is in use by another job" in cluster.train(tmp_path / "other", *options, expect=2).err
    assert not (tmp_path / "other").exists()
    with s3.away():
        hold.release()
        job.wait_until(lambda: runs.saved_steps(tmp_path / "run") == [3, 6] and "Trying again" in job.err)
    assert job.wait().code == 0 and sealed(url) == [3, 6]


def test_a_mirror_that_stays_away_ends_the_run_with_its_steps_saved(s3, tmp_path):
    url, hold = f"{s3.bucket()}/run", cluster.Hold(tmp_path, 1)
    options = [f"checkpoint={{every: 0, mirror: '{url}'}}", "parallel.timeout=1", hold.override]
    job = cluster.start(tmp_path / "run", *options)
    hold.reached(job, 1)
    with s3.away():
        hold.release()
        result = job.wait()
    assert result.code == 1 and "no answer within 1 s" in result.err and "Traceback" not in result.err
    assert sealed(url) == [] and "Nothing to train" in cluster.train(tmp_path / "run", *options).err
    assert sealed(url) == [6]


@pytest.fixture
def mirrored(tmp_path):
    """A finished run with a folder for its mirror, and the overrides that made it."""
    options = [f"checkpoint={{every: 2, keep: 0, mirror: {tmp_path / 'mirror'}}}"]
    cluster.train(tmp_path / "first", *options)
    return tmp_path / "mirror", options


def test_a_folder_that_was_left_behind_gives_way_to_the_mirror(tmp_path, mirrored):
    mirror, options = mirrored
    back = f"resume={tmp_path / 'second/checkpoints/step_00000002'}"
    cluster.train(tmp_path / "second", *options, back, "optimizer.lr=0.5", "train.steps=4")
    assert runs.saved_steps(mirror) == [2, 4] and (mirror / "checkpoints/set_aside_1_step_00000006").is_dir()

    result = cluster.train(tmp_path / "first", *options, "optimizer.lr=0.5", "train.steps=5")
    assert "Resuming from step 4" in result.err
    assert runs.metrics(tmp_path / "first")[:4] == runs.metrics(tmp_path / "second")
    assert len(list((tmp_path / "first/checkpoints").glob("set_aside_*"))) == 2


def test_damage_is_mended_from_the_mirror_or_passed_over(tmp_path, mirrored):
    mirror, options = mirrored
    shard = "checkpoints/step_00000006/__0_0.distcp"
    (tmp_path / "first" / shard).write_bytes(b"damaged")
    assert "Nothing to train" in cluster.train(tmp_path / "first", *options).err
    (mirror / shard).write_bytes(b"damaged")
    error = cluster.train(tmp_path / "empty", *options).err
    assert "does not match its checksum" in error and "Resuming from step 4" in error
    runs.assert_same_state(mirror, tmp_path / "first")


def test_a_mirror_takes_no_other_run_and_a_new_one_gets_what_the_folder_has(tmp_path, mirrored):
    mirror, options = mirrored
    cluster.train(other := tmp_path / "other", "seed=5")
    before = cluster.contents(mirror / "checkpoints"), cluster.contents(other / "checkpoints")
    assert "holds another run" in cluster.train(other, *options, "seed=5", expect=2).err
    assert "already holds a run" in cluster.train(tmp_path / "new", *options, "resume=none", expect=2).err
    assert (cluster.contents(mirror / "checkpoints"), cluster.contents(other / "checkpoints")) == before

    cluster.train(other, "seed=5", f"checkpoint.mirror={tmp_path / 'late'}")
    runs.assert_same_state(tmp_path / "late", other)
    assert runs.metrics(tmp_path / "late") == runs.metrics(other)


def test_a_kill_during_a_runs_first_upload_loses_nothing(s3, tmp_path):
    url = f"{s3.bucket()}/run"
    cluster.train(tmp_path, "checkpoint.every=2")
    options = [f"checkpoint={{every: 2, mirror: '{url}'}}"]
    Stall(s3, "step_00000004/__0_0").kill([cluster.start(tmp_path, *options)])
    assert "Nothing to train" in cluster.train(tmp_path, *options).err
    assert sealed(url) == runs.saved_steps(tmp_path) == [2, 4, 6]


def test_a_damaged_seal_does_not_harm_the_folders_whole_checkpoint(tmp_path, mirrored):
    mirror, options = mirrored
    (mirror / "checkpoints/step_00000006/manifest.json").write_text("")
    assert "Nothing to train" in cluster.train(tmp_path / "first", *options).err
    runs.latest(tmp_path / "first").verify()


def test_parts_of_a_run_do_not_start_afresh_in_a_mistyped_mirror(tmp_path, mirrored):
    for shard in tmp_path.glob("first/checkpoints/*/*.distcp"):
        shard.unlink()
    for _ in range(2):
        error = cluster.train(tmp_path / "first", f"checkpoint.mirror={tmp_path / 'miror'}", expect=2).err
        assert f"Give file://{mirrored[0]} again" in error


def test_the_best_checkpoint_is_fetched_for_a_folder_that_resumed_after_it(tmp_path):
    options = ["hooks=[{type: Scores, scores: [3, 1, 2, 2, 2, 2]}]", "eval.every=1"]
    options += [f"checkpoint={{best: val_score, keep: 1, mirror: {tmp_path / 'mirror'}}}"]
    cluster.train(tmp_path / "first", *options, "train.steps=4")
    cluster.train(tmp_path / "second", *options)
    assert runs.saved_steps(tmp_path / "mirror") == [2, 6]
    for place in (tmp_path / "second", f"file://{tmp_path / 'mirror'}"):
        assert load(place).stored.info["progress"]["step"] == 2


def test_adapters_that_are_trained_again_replace_the_mirrors(tmp_path):
    folder, mirror = tmp_path / "run", Remote.at(str(tmp_path / "mirror"))
    (adapter := folder / "adapters/step_00000004/a.safetensors").parent.mkdir(parents=True)
    (mirror / "checkpoints/step_00000002/manifest.json").write_bytes(b"{}")
    for content in (b"first", b"again"):
        adapter.write_bytes(content)
        Records(folder, mirror).upload()
    assert (mirror / "adapters/step_00000004/a.safetensors").read_bytes() == b"again"


def test_mistakes_about_places_are_named(s3, tmp_path):
    (stranger := tmp_path / "mirror/checkpoints/step_3/model.pt").parent.mkdir(parents=True)
    stranger.touch()
    for mirror, words in {
        tmp_path / "mirror": "has a checkpoints that no run wrote",
        "s3://no-such-bucket/run": "bucket does not exist",
        "s3:/bucket/run": "needs both slashes",
    }.items():
        assert words in cluster.train(tmp_path / "run", f"checkpoint.mirror={mirror}", expect=2).err
    assert stranger.exists() and not (tmp_path / "run").exists()
    assert "should be a local path" in jobs.run("export", tmp_path, "--out", "s3://b/x", expect=2).err
    url = s3.bucket(tmp_path)
    s3.requests.clear()
    with pytest.raises(UserError, match="is no run, and holds no weights"):
        load(url)
    assert not [path for _, path in s3.requests if path.endswith("model.pt")]


def test_sample_export_and_init_from_take_a_url(s3, tmp_path, clips, unbroken):
    url = s3.bucket(unbroken)
    jobs.run("export", url, "--out", tmp_path / "export")
    export = s3.bucket(tmp_path / "export")
    for name, place in {"here": unbroken, "run": url, "export": export}.items():
        jobs.run("sample", place, "--prompt", "a clip", "--steps", 2, "--out", tmp_path / "clips" / name)
    assert len({path.read_bytes() for path in tmp_path.glob("clips/*/*.mp4")}) == 1

    for name, place in {"here": unbroken, "there": url}.items():
        runs.train(tmp_path / name, clips, *FITTED, "train.steps=1", f"init_from={place}")
    runs.assert_same_state(tmp_path / "here", tmp_path / "there")
    assert runs.latest(tmp_path / "there").config["init_from"] == url
    with pytest.raises(UserError, match="nothing: does not exist"):
        load(f"{url}/nothing")


def test_a_silent_job_on_another_machine_is_replaced_and_then_writes_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENT_SECONDS", 0.5)
    monkeypatch.setattr(lease, "LEAVING_SECONDS", 0.0)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 600)
    mirror = Remote(f"memory://{tmp_path}")
    with lease.Lease(mirror) as first:
        first.file.write_bytes(json.dumps({"machine": "another", "pid": 1}).encode())
        with lease.Lease(mirror) as second:
            second.check()
            with pytest.raises(RunError, match="another job has taken over"):
                first.check()


def test_a_living_job_on_another_machine_keeps_the_mirror(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEAVING_SECONDS", 0.0)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    mirror, machines = Remote(f"memory://{tmp_path}"), iter("ab")
    monkeypatch.setattr(lease, "_process", lambda pid: {"machine": next(machines), "pid": pid})
    with lease.Lease(mirror) as first:
        with pytest.raises(UserError, match="is in use by another job"), lease.Lease(mirror):
            pass
        first.check()
