import os
import random
import signal
import time

from support import cluster, jobs, runs

from cineloom.engine.checkpoint.stored import checkpoint_folder


def test_a_run_that_is_killed_again_and_again_ends_like_an_unbroken_one(tmp_path, clips):
    options = [cluster.PLUGIN, "auto_encoder={type: Patches, fit_steps: 12}", "data.cache=auto"]
    options += ["train.steps=24", "checkpoint={every: 2, keep: 2}", "parallel.strategy=fsdp"]
    runs.train(tmp_path / "unbroken", clips, *options, ranks=2)

    run_dir, rng = tmp_path / "killed", random.Random(0)
    fit_dir = run_dir / "auto_encoder"

    def start(**env):
        return jobs.start("train", *runs.train_arguments(run_dir, clips, *options), ranks=2, env=env)

    def kill(job):
        family = job.family()
        os.kill(rng.choice(job.pids), signal.SIGKILL)
        assert job.wait().code != 0
        cluster.assert_all_end(family)

    job = start(STALL_FIT_AFTER=checkpoint_folder(fit_dir, 2))
    job.wait_until(lambda: runs.saved_steps(fit_dir))
    kill(job)
    assert not (fit_dir / "weights.safetensors").exists()

    for step in (4, 12):  # while a checkpoint is being written
        job = start(STALL_SAVE=f".unfinished_step_{step:08d}")
        job.wait_until(lambda step=step: any(run_dir.glob(f"checkpoints/.unfinished_*0{step}/*.distcp")))
        kill(job)
        assert runs.saved_steps(run_dir)[-1] == step - 2

        job = start(STALL_SAVE=f".unfinished_step_{step + 6:08d}")  # at any moment before that
        job.wait_until(lambda job=job: "Resuming" in job.err)
        time.sleep(rng.uniform(0, 0.4))
        kill(job)

    assert start().wait().code == 0
    for part in (".", "auto_encoder"):
        runs.assert_same_state(run_dir / part, tmp_path / "unbroken" / part)
        assert runs.metrics(run_dir / part) == runs.metrics(tmp_path / "unbroken" / part)
    assert [line["step"] for line in runs.metrics(run_dir)] == list(range(1, 25))
    assert sorted(path.name for path in (run_dir / "checkpoints").iterdir()) == [
        "step_00000022",
        "step_00000024",
    ]
