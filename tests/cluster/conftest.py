import pytest
from support import cluster, jobs


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The `points` recipe on two ranks, with a checkpoint of each step. Tests must not change it."""
    run_dir = tmp_path_factory.mktemp("unbroken")
    cluster.train(run_dir, cluster.EVERY_STEP, ranks=2)
    return run_dir


@pytest.fixture(autouse=True)
def no_job_outlives_its_test(monkeypatch):
    started, construct = [], jobs.Job.__init__
    monkeypatch.setattr(jobs.Job, "__init__", lambda job: started.append(job) or construct(job))
    yield
    for job in started:
        job.kill()
