import os
import signal

import pytest
from support import cluster, jobs, runs
from support.terminals import in_a_terminal, into_a_closed_pipe, under_nohup

ENDLESS = ["train.steps=1000000", "checkpoint.every=0"]


def assert_stopped_and_saved(job, run_dir):
    result = job.wait()
    [step] = runs.saved_steps(run_dir)
    assert result.code == 0 and f"Stopped and saved at step {step}" in result.err, result.err
    assert "Traceback" not in result.err and runs.metrics(run_dir)[-1]["step"] == step
    runs.latest(run_dir).verify()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda n: n.name)
def test_a_signal_to_one_rank_saves_on_all_and_the_run_continues_bit_for_bit(tmp_path, unbroken, number):
    hold, run_dir = cluster.Hold(tmp_path, 2), tmp_path / "run"
    job = cluster.start(run_dir, hold.override, ranks=2)
    os.kill(hold.reached(job, 2)[1], number)
    hold.release()
    assert_stopped_and_saved(job, run_dir)
    assert runs.saved_steps(run_dir) == [3]
    cluster.train(run_dir, hold.override, ranks=2)
    runs.assert_same_state(run_dir, unbroken)
    assert runs.metrics(run_dir) == runs.metrics(unbroken)


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP], ids=lambda n: n.name
)
def test_loader_workers_and_decoders_outlast_a_signal_to_every_process(tmp_path, clips, number):
    hold, run_dir = cluster.Hold(tmp_path, 2), tmp_path / "run"
    options = [cluster.PLUGIN, hold.override, "data.num_workers=2", "train.grad_accum=2", *ENDLESS]
    job = jobs.start("train", *runs.train_arguments(run_dir, clips, *options))
    hold.reached(job, 1)
    family = job.family()
    assert len(family) >= 3
    for process in family:
        process.send_signal(number)
    hold.release()
    assert_stopped_and_saved(job, run_dir)
    assert not (run_dir / "rejected.jsonl").exists()
    cluster.assert_all_end(family)


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGUSR1), (os.killpg, signal.SIGINT)])
def test_a_signal_to_the_launcher_or_its_group_saves_and_exits(tmp_path, send, number):
    hold, run_dir = cluster.Hold(tmp_path, 2), tmp_path / "run"
    job = cluster.start_launcher(run_dir, hold.override, "data.num_workers=1", *ENDLESS)
    hold.reached(job, 2)
    family = job.family()
    send(job.pids[0], number)
    hold.release()
    assert_stopped_and_saved(job, run_dir)
    cluster.assert_all_end(family)


@pytest.mark.parametrize("nproc", [1, 2])
def test_the_second_ctrl_c_quits_even_while_a_loader_worker_is_stuck(tmp_path, nproc):
    options = [f"data.dataset.stuck={tmp_path / 'stuck'}", f"parallel.nproc={nproc}", "data.num_workers=1"]
    job = cluster.start(tmp_path / "run", *options)
    job.wait_until((tmp_path / "stuck").exists)
    family = job.family()
    os.kill(job.pids[0], signal.SIGINT)
    job.wait_until(lambda: "Press Ctrl-C again" in job.err)
    os.kill(job.pids[0], signal.SIGINT)
    result = job.wait()
    assert result.code == 130 and "Traceback" not in result.err
    assert runs.saved_steps(tmp_path / "run") == []
    cluster.assert_all_end(family)


def test_a_hangup_that_the_job_was_told_to_ignore_stays_ignored(tmp_path):
    hold, run_dir = cluster.Hold(tmp_path, 2), tmp_path / "run"
    job = cluster.start(run_dir, hold.override, "parallel.nproc=2", "data.num_workers=1", main=under_nohup)
    hold.reached(job, 2)
    for process in job.family():
        process.send_signal(signal.SIGHUP)
    hold.release()
    assert "Finished at step 6" in job.wait().err


def test_a_closed_terminal_saves_and_stops(tmp_path):
    hold, run_dir, (window, terminal) = cluster.Hold(tmp_path, 2), tmp_path / "run", os.openpty()
    options = [f"hooks=[{hold.spec}, {{type: Chatter}}]", "parallel.nproc=2", "data.num_workers=1", *ENDLESS]
    job = cluster.start(run_dir, *options, env={"TERMINAL": os.ttyname(terminal)}, main=in_a_terminal)
    hold.reached(job, 2)
    family = job.family()
    os.close(terminal)
    os.close(window)
    hold.release()
    assert job.wait().code == 0
    [step] = runs.saved_steps(run_dir)
    assert f"Stopped and saved at step {step}" in (run_dir / "log.txt").read_text()
    cluster.assert_all_end(family)


def test_a_closed_pipe_does_not_end_the_run(tmp_path):
    cluster.train(tmp_path, "hooks=[{type: Chatter}]", main=into_a_closed_pipe)
    assert runs.saved_steps(tmp_path) == [6]
