import pytest
import torch
from support import runs

from cineloom.engine.checkpoint.stored import Checkpoint, checkpoint_folder


@pytest.fixture(scope="module")
def reference(tmp_path_factory, clips):
    run_dir = tmp_path_factory.mktemp("reference")
    runs.train(run_dir, clips, "train.grad_accum=2", "checkpoint.every=1", "checkpoint.keep=0")
    return run_dir


def test_two_ranks_equal_one_rank_with_accumulation(tmp_path, clips, reference):
    runs.train(tmp_path, clips, ranks=2)
    runs.assert_same_state(tmp_path, reference, 1e-6)
    assert runs.losses(tmp_path) == pytest.approx(runs.losses(reference), abs=1e-6)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_sharded_ema_equals_plain_ema(tmp_path, clips, strategy):
    options = [f"parallel.strategy={strategy}", "checkpoint={every: 1, keep: 0}", "ema.warmup=false"]
    runs.train(tmp_path, clips, *options, ranks=3)
    steps = [Checkpoint(checkpoint_folder(tmp_path, step)) for step in range(1, 7)]
    plain = steps[0].weights("ema")
    for checkpoint in steps[1:]:
        plain = {name: 0.8 * plain[name] + 0.2 * weight for name, weight in checkpoint.weights("raw").items()}
    torch.testing.assert_close(steps[-1].weights("ema"), plain, rtol=0, atol=1e-6)
    assert not torch.equal(plain["out.weight"], steps[-1].weights("raw")["out.weight"])


@pytest.mark.parametrize(("ranks", "precision"), [(1, "fp32"), (1, "fp16"), (3, "fp32")])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(tmp_path, clips, ranks, precision):
    common = [f"train.precision={precision}", "log.every=2"]
    runs.train(tmp_path / "unbroken", clips, *common, "checkpoint.every=3", ranks=ranks)
    third = checkpoint_folder(tmp_path / "unbroken", 3)
    runs.train(tmp_path / "resumed", clips, *common, f"resume={third}", ranks=ranks)
    runs.assert_same_state(tmp_path / "resumed", tmp_path / "unbroken")
    assert runs.metrics(tmp_path / "resumed") == runs.metrics(tmp_path / "unbroken")[1:]
    assert runs.latest(tmp_path / "resumed").info == runs.latest(tmp_path / "unbroken").info


def test_loader_workers_change_nothing(tmp_path, clips, reference):
    runs.train(tmp_path, clips, "train.grad_accum=2", "data.num_workers=3")
    runs.assert_same_state(tmp_path, reference)
