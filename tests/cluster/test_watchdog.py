"""`parallel.timeout` ends a job for a rank that is stuck, and not for one that is slow."""

import pytest
from support import cluster, jobs, runs

from cineloom.engine.launch.watchdog import Pulse, judge

SHORT = "parallel={nproc: 2, timeout: 3}"


def fault(kind, rank=1):
    return f"hooks=[{{type: Fault, kind: {kind}, step: 1, on_rank: {rank}}}]"


def test_a_rank_that_calls_a_model_writes_files_or_has_a_child_note_progress_is_waited_for(tmp_path):
    result = cluster.start(tmp_path, SHORT, "train.steps=3", "hooks=[{type: Slow, seconds: 5}]").wait()
    assert result.code == 0 and runs.saved_steps(tmp_path) == [3], result.err


def test_a_rank_that_spins_is_stopped_or_is_deadlocked_is_named(tmp_path):
    kinds = ("spin", "stop", "deadlock")
    started = [cluster.start(tmp_path / kind, SHORT, fault(kind)) for kind in kinds]  # they mostly wait
    spun, stopped, deadlocked = results = [job.wait() for job in started]
    assert [result.code for result in results] == [1, 1, 1]
    assert all("error: rank 1 died or got stuck" in result.err for result in (spun, stopped)), results
    assert "error: all ranks got stuck" in deadlocked.err
    for result in (spun, deadlocked):
        assert "cluster_plugin.py" in result.err.partition("Rank 1 was here")[2]


def test_a_stopped_rank_0_is_named_although_it_holds_the_store(tmp_path):
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}
    options = ["parallel.timeout=5", fault("stop", rank=0)]
    machines = [cluster.start(tmp_path, *options, env=place | {"RANK": rank}) for rank in (0, 1)]
    result = machines[1].wait()
    assert result.code == 1 and "error: rank 0 died or got stuck" in result.err, result.err


@pytest.mark.parametrize(
    ("now", "named"),
    [
        ([(1, 19), (0, 20), (0, 20)], None),
        ([(20, 0), (0, 20), (0, 0)], [2]),
        ([(0, 20), (0, 20), (0, 20)], [0, 1, 2]),
    ],
)
def test_the_ranks_that_neither_work_nor_wait_are_to_blame_or_else_all_if_none_works(now, named):
    verdict = judge([Pulse()] * 3, [Pulse(*pulse) for pulse in now], 10)
    assert (verdict and verdict.ranks) == named
