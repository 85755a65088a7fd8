import math

import pytest
import torch
from support import gradients, runs

from cineloom.engine.checkpoint.stored import Checkpoint, checkpoint_folder
from cineloom.engine.optim.param_groups import rate_groups
from cineloom.utils.errors import UserError
from cineloom.utils.registry import SCHEDULE


def rates(total, **spec):
    schedule = SCHEDULE.build(spec)
    return [schedule(step, total) for step in range(total)]


def test_schedules_warm_up_and_then_decay():
    assert rates(4, type="constant", warmup_steps=2) == [0.5, 1, 1, 1]
    assert rates(3, type="constant", warmup_steps=2, start_factor=0.1) == pytest.approx([0.55, 1, 1])
    assert rates(6, type="linear", warmup_steps=2) == [0.5, 1, 1, 0.75, 0.5, 0.25]
    cosine = [0.1 + 0.9 * (1 + math.cos(math.pi * k / 4)) / 2 for k in range(4)]
    assert rates(4, type="cosine", final_factor=0.1) == pytest.approx(cosine)


def test_a_warm_up_may_be_a_share_of_the_run():
    assert rates(100, type="linear", warmup_ratio=0.07) == rates(100, type="linear", warmup_steps=7)


def test_rate_factors_go_to_the_innermost_part_that_is_named():
    def pair():
        return torch.nn.ModuleDict({name: torch.nn.Linear(1, 1, bias=False) for name in ("norm", "norm2")})

    model = torch.nn.ModuleDict({"a": pair(), "b": pair()})
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = rate_groups(model, {"norm": 3, "a": 0.5, "b.norm": 2})
    assert {factor: [names[p] for p in group] for factor, group in groups.items()} == {
        1: ["b.norm2.weight"],
        3: ["a.norm.weight"],
        0.5: ["a.norm2.weight"],
        2: ["b.norm.weight"],
    }
    with pytest.raises(UserError, match=r"no parameter's name has the part 'nrom'\. Did you mean 'norm'"):
        rate_groups(model, {"nrom": 2})


def test_a_warm_up_may_be_longer_than_the_run():
    assert rates(2, type="cosine", warmup_steps=100) == [0.01, 0.02]


def test_the_schedule_counts_updates_and_not_micro_batches(tmp_path, clips):
    runs.train(tmp_path, clips, "train.grad_accum=3", "train.steps=4")
    assert [line["lr"] for line in runs.metrics(tmp_path)] == pytest.approx([1e-3, 2e-3, 3e-3, 3e-3])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("clip", "order"), [("clip_norm", 2), ("clip_value", math.inf)])
def test_clipping_bounds_the_update(tmp_path, clips, clip, order, precision):
    plain = ["optimizer={type: SGD, lr: 1}", "schedule.warmup_steps=0", "checkpoint.every=1", "train.steps=2"]
    runs.train(
        tmp_path, clips, *plain, "train.clip_norm=null", f"train.{clip}=0.001", f"train.precision={precision}"
    )
    one, two = (Checkpoint(checkpoint_folder(tmp_path, step)).weights("raw") for step in (1, 2))
    change = torch.cat([(two[name] - one[name]).flatten() for name in one])
    assert change.norm(order).item() == pytest.approx(0.001, rel=1e-2)


@pytest.mark.parametrize("model", [[], runs.UNET], ids=["dit", "unet"])
def test_half_precision_follows_full_precision_with_float32_state(tmp_path, clips, model):
    gradients.assert_precisions_follow_the_cpu(tmp_path, clips, model)
    for precision in ("fp16", "bf16"):
        half, full = runs.metrics(tmp_path / precision), runs.metrics(tmp_path / "fp32")
        assert half != full
        for name in ("loss", "grad_norm"):
            assert [line[name] for line in half] == pytest.approx([line[name] for line in full], rel=0.05)
        assert {tensor.dtype for tensor in runs.tensors(tmp_path / precision).values()} == {torch.float32}


def test_the_seed_decides_the_run(tmp_path, clips):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        runs.train(tmp_path / name, clips, f"seed={seed}", "train.deterministic=true", "train.steps=2")
    runs.assert_same_state(tmp_path / "a", tmp_path / "b")
    assert runs.losses(tmp_path / "a") != runs.losses(tmp_path / "c")
