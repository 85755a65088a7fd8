"""Jobs on the `points` recipe, and ways to catch one at a chosen step."""

import time
from pathlib import Path

import psutil
from support import jobs

HERE = Path(__file__).parent
PLUGIN = f"imports=[{HERE / 'cluster_plugin.py'}]"
EVERY_STEP = "checkpoint={every: 1, keep: 0}"


def arguments(run_dir, *overrides):
    return ["--cfg", HERE / "points.yaml", f"run_dir={run_dir}", *overrides]


def train(run_dir, *overrides, **options):
    return jobs.run("train", *arguments(run_dir, *overrides), **options)


def start(run_dir, *overrides, **options):
    """For tests of how ranks are watched. `start_launcher` is for those of how they come about."""
    return jobs.start("train", *arguments(run_dir, *overrides), fork_ranks=True, **options)


def start_launcher(run_dir, *overrides, **options):
    return jobs.start_script("train_net.py", *arguments(run_dir, "parallel.nproc=2", *overrides), **options)


def start_torchrun(options, run_dir, *overrides):
    return jobs.start_script(HERE / "torchrun.py", *options, "train_net.py", *arguments(run_dir, *overrides))


class Hold:
    """Keeps every rank waiting after `step`, until `release`."""

    def __init__(self, folder, step):
        self.folder = folder / "hold"
        self.folder.mkdir()
        self.spec = f"{{type: Hold, folder: {self.folder}, step: {step}}}"
        self.override = f"hooks=[{self.spec}]"

    def reached(self, job, ranks):
        """Wait for the ranks, and return their pids."""
        files = [self.folder / str(rank) for rank in range(ranks)]
        job.wait_until(lambda: all(file.exists() for file in files))
        return [int(file.read_text()) for file in files]

    def release(self):
        (self.folder / "go").touch()


def assert_all_end(processes, within=60):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + within
    while (left := list(filter(lives, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in left:
        process.kill()
    assert not left


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
