import os
import re
import signal

import psutil
import pytest
from support import cluster, jobs, runs


def machine(rank, port, machines=2):
    return {"RANK": rank, "WORLD_SIZE": machines, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def fault(kind, step=2, rank=1, more=""):
    return f"{{type: Fault, kind: {kind}, step: {step}, on_rank: {rank}, {more}}}"


def errors(result):
    return [line for line in result.err.splitlines() if "error" in line.lower()]


def test_two_torchrun_nodes_train_together_and_a_killed_worker_comes_back(tmp_path, unbroken):
    options = ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=1", f"--master-port={jobs.free_port()}"]
    hooks = f"hooks=[{fault('die', step=4, more=f'once: {tmp_path}/died')}]"
    overrides = [
        hooks,
        "checkpoint.every=1",
        "parallel.nproc=4",
    ]  # torchrun's count holds, and none is spawned
    nodes = [
        cluster.start_torchrun([*options, f"--node-rank={n}"], tmp_path / "run", *overrides) for n in (0, 1)
    ]
    results = [node.wait() for node in nodes]
    assert [result.code for result in results] == [0, 0], results
    assert (tmp_path / "died").exists() and "Resuming from step" in results[0].err
    runs.assert_same_state(tmp_path / "run", unbroken)
    assert runs.metrics(tmp_path / "run") == runs.metrics(unbroken)


def test_torchrun_passes_a_signal_on_and_leaves_no_worker_when_it_is_killed(tmp_path):
    hold, run_dir = cluster.Hold(tmp_path, 2), tmp_path / "run"
    options = ["--signals-to-handle=SIGTERM,SIGUSR1", "--shutdown-timeout=250"]
    command = [run_dir, hold.override, "train.steps=1000000", "checkpoint.every=0"]
    job = cluster.start_torchrun([*options, f"--master-port={jobs.free_port()}"], *command)
    hold.reached(job, 1)
    os.kill(job.pids[0], signal.SIGUSR1)
    hold.release()
    assert "Stopped and saved" in job.wait().err
    [step] = runs.saved_steps(run_dir)

    job = cluster.start_torchrun([*options, f"--master-port={jobs.free_port()}"], *command)
    job.wait_until(lambda: f"Resuming from step {step}" in job.err)
    family = job.family()
    job.kill()
    cluster.assert_all_end(family)


def test_one_process_per_machine_starts_its_ranks(tmp_path):
    port, options = jobs.free_port(), ["parallel={nproc: 2, strategy: hsdp}"]
    machines = [cluster.start(tmp_path / "four", *options, env=machine(rank, port)) for rank in (0, 1)]
    results = [job.wait() for job in machines]
    assert [result.code for result in results] == [0, 0], results
    cluster.train(tmp_path / "one", "train.grad_accum=4")
    runs.assert_same_state(tmp_path / "four", tmp_path / "one", 2e-5)


@pytest.mark.parametrize(
    ("variables", "code", "message"),
    [
        ({"RANK": 2}, 2, "RANK is 2"),
        ({"RANK": "first"}, 2, "RANK should be a whole number"),
        ({"MASTER_ADDR": ""}, 2, "MASTER_ADDR must name"),
        ({"MASTER_PORT": "http"}, 2, "MASTER_PORT should be a port number"),
        ({}, 1, "rank 1 did not start within parallel.timeout"),
    ],
)
def test_a_wrong_or_missing_machine_is_named(tmp_path, variables, code, message):
    env = machine(0, jobs.free_port()) | variables
    assert message in cluster.train(tmp_path / "run", "parallel.timeout=1", env=env, expect=code).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "first", "later"),
    [
        ("raise", "rank 1 failed", "ZeroDivisionError: the hook's own words"),
        ("die", "rank 1 was killed", "SIGKILL"),
    ],
)
def test_a_failed_rank_ends_the_job_with_its_error_first(tmp_path, kind, first, later):
    hold = cluster.Hold(tmp_path, 1)
    hooks = f"hooks=[{hold.spec}, {fault(kind)}]"
    job = cluster.start(tmp_path / "run", "parallel.nproc=2", "data.num_workers=1", hooks)
    hold.reached(job, 2)
    family = job.family()
    hold.release()
    result = job.wait()
    assert result.code == 1 and first in errors(result)[0] and later in result.err, result.err
    cluster.assert_all_end(family)


def test_a_killed_launcher_leaves_no_process(tmp_path):
    hold = cluster.Hold(tmp_path, 2)
    job = cluster.start(
        tmp_path / "run", "parallel.nproc=2", "data.num_workers=1", hold.override, env={"TMPDIR": tmp_path}
    )
    hold.reached(job, 2)
    family = job.family()
    job.kill()
    assert len(family) >= 5
    cluster.assert_all_end(family)


def test_a_groups_own_timeout_names_the_stuck_rank_with_its_stack(tmp_path):
    job = cluster.start(
        tmp_path, "parallel.nproc=2", f"hooks=[{{type: Impatience}}, {fault('hang', step=1)}]"
    )
    job.wait_until((tmp_path / "hanging").exists)
    family = job.family()
    result = job.wait()
    assert result.code == 1 and "rank 1 died or got stuck" in errors(result)[0], result.err
    assert "cluster_plugin.py" in result.err.partition("Rank 1 was here")[2]
    cluster.assert_all_end(family)


@pytest.mark.parametrize(
    "said",
    [
        "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
        "NCCL error in: NCCLUtils.cpp:94, unhandled system error\nLast error:\nCall to ibv_reg_mr failed",
    ],
    ids=["memory", "other"],
)
def test_an_error_of_nccl_is_shown_whole_and_blames_no_other_rank(tmp_path, said):
    job = cluster.start(tmp_path, "parallel.nproc=2", f"hooks=[{fault('nccl')}]", env={"NCCL_SAYS": said})
    result = job.wait()
    assert result.code == 1 and "rank 1 failed" in errors(result)[0], result.err
    assert said in result.err and "died" not in result.err


def test_a_stuck_machine_ends_too_under_hybrid_sharding(tmp_path):
    port, options = jobs.free_port(), ["parallel={strategy: hsdp, shard_size: 2, timeout: 8}"]
    options += [f"hooks=[{fault('hang', rank=3)}]"]
    machines = [cluster.start(tmp_path, *options, env=machine(rank, port, 4)) for rank in range(4)]
    machines[3].wait_until((tmp_path / "hanging").exists)
    cluster.assert_all_end([psutil.Process(job.pids[0]) for job in machines], within=120)
    results = [job.wait() for job in machines]
    assert [result.code for result in results] == [1] * 4
    assert any(re.search("ranks? .*3 died or got stuck", result.err) for result in results), results
    assert "cluster_plugin.py" in results[3].err.partition("Rank 3 was here")[2]
