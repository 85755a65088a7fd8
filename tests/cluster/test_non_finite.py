import pytest
from support import cluster, runs


@pytest.mark.parametrize(("bad", "strategy"), [("loss", "ddp"), ("loss", "fsdp"), ("gradient", "fsdp")])
def test_one_ranks_bad_batch_skips_the_update_on_all(tmp_path, unbroken, bad, strategy):
    task = f"task={{bad: {bad}, bad_calls: [3, 5], trace: {tmp_path / 'trace'}}}"
    options = [task, f"parallel.strategy={strategy}", "model.buffers=true", "train.max_skipped=2"]
    result = cluster.train(tmp_path / "run", *options, ranks=2)

    warnings = [line for line in result.err.splitlines() if f"the {bad} is not finite" in line]
    spoilt = [line["rows"] for line in runs.json_lines(tmp_path / "trace") if line["spoilt"]]
    assert len(warnings) == len(spoilt) == 2
    for warning, rows in zip(warnings, spoilt, strict=True):
        names = ", ".join(f"point{row:02d}" for row in rows)
        assert warning.endswith(f"on {names}") if bad == "loss" else f"point{rows[0]:02d}" in warning

    def schedule(run_dir):
        return [(line["step"], line["lr"]) for line in runs.metrics(run_dir)]

    assert schedule(tmp_path / "run") == schedule(unbroken)
    stored, tensors = runs.latest(tmp_path / "run"), runs.tensors(tmp_path / "run")
    assert stored.info["progress"]["micro_batches"] == 2 * (6 + 2)
    assert stored.state["optimizer"]["first.weight"]["step"] == tensors["model/norm.num_batches_tracked"] == 6
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_the_run_stops_after_max_skipped_with_its_last_checkpoint_whole(tmp_path, unbroken):
    options = ["task.bad_calls=[3, 4]", "train.max_skipped=2", "checkpoint.every=2"]
    result = cluster.train(tmp_path, *options, ranks=2, expect=1)
    assert "2 updates in a row were not finite" in result.err and "Traceback" not in result.err
    assert runs.saved_steps(tmp_path) == [2]
    runs.latest(tmp_path).verify()
    assert runs.losses(tmp_path) == runs.losses(unbroken)[:2]


def test_a_float16_overflow_lowers_the_scale_on_all_ranks_and_is_no_failure(tmp_path):
    options = ["train.precision=fp16", "task.gain=100", "train.max_skipped=1", "parallel.strategy=fsdp"]
    result = cluster.train(tmp_path, *options, ranks=2)
    info = runs.latest(tmp_path).info
    overflows = info["progress"]["micro_batches"] // 2 - 6
    assert overflows > 1 and info["loss_scale"]["value"] == 2 ** (16 - overflows)
    assert "Skipped" not in result.err and len(runs.losses(tmp_path)) == 6
