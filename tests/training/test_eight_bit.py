import pytest
import torch
from support import pretend, runs
from torch import nn

from cineloom.engine.optim.optimizers import adamw, adamw_8bit, state_share


def stepped(make, weight, gradients):
    parameter = nn.Parameter(weight.clone())
    optimizer = make([{"params": [parameter]}], lr=0.01, betas=(0.8, 0.99), weight_decay=0.5)
    for gradient in gradients:
        parameter.grad = torch.empty_like(parameter).copy_(gradient)
        optimizer.step()
    return parameter.detach(), optimizer


@pytest.mark.parametrize("shape", [(16, 512), (300, 16), (15, 300), (32, 16, 3, 3), (8, 64, 4, 4)])
def test_its_steps_are_adamws_whatever_the_rows_length_scale_and_layout(shape):
    weight, *gradients = torch.randn(11, *shape, generator=torch.Generator().manual_seed(0))
    if len(shape) == 4:
        weight = weight.contiguous(memory_format=torch.channels_last)
    scales = torch.logspace(0, -6, len(weight)).index_fill(0, torch.tensor(1), 0)
    gradients = [gradient * scales.view(-1, *[1] * (len(shape) - 1)) for gradient in gradients]
    (exact, _), (found, optimizer) = (stepped(make, weight, gradients) for make in (adamw, adamw_8bit))
    errors, moves = ((found - exact).flatten(1).norm(dim=1), (exact - weight).flatten(1).norm(dim=1))
    assert errors.any() and (errors < 0.03 * moves).all()
    assert {state["exp_avg_sq"].dtype for state in optimizer.state.values()} == {torch.uint8}


@pytest.mark.parametrize("shape", [(), (5000,), (32, 32), (1024, 8)])
def test_small_and_narrow_parameters_get_plain_adamw(shape):
    weight, *gradients = torch.randn(4, *shape)
    assert torch.equal(stepped(adamw, weight, gradients)[0], stepped(adamw_8bit, weight, gradients)[0])


def test_its_state_takes_about_two_bytes_a_parameter_also_when_it_is_loaded():
    assert 4 * state_share({"type": "AdamW8bit"}) == pytest.approx(2, abs=0.07)
    weight = torch.ones(16, 512)
    stored, optimizer = stepped(adamw_8bit, weight, [weight])[1], stepped(adamw_8bit, weight, [])[1]
    optimizer.load_state_dict(stored.state_dict())
    (state,) = optimizer.state.values()
    assert sum(v.nbytes for v in state.values() if torch.is_tensor(v)) == (2 + 8 / 256) * weight.numel()


def test_a_run_follows_adamws_loss_and_cannot_change_its_optimizer(tmp_path, clips):
    options = ["model.dim=64", "train.steps=60", "optimizer.eps=1e-8"]
    eight_bit = "optimizer={type: AdamW8bit, lr: 3e-3, weight_decay: 0.01}"
    runs.train(tmp_path / "plain", clips, *options)
    runs.train(tmp_path / "narrow", clips, *options, eight_bit)
    plain, narrow = (
        torch.tensor(runs.losses(tmp_path / run)).view(-1, 10).mean(1) for run in ("plain", "narrow")
    )
    assert plain[-1] < 0.7 * plain[0] and not torch.equal(plain, narrow)
    torch.testing.assert_close(narrow, plain, rtol=0.02, atol=0)
    refused = runs.train(tmp_path / "plain", clips, *options, eight_bit, "train.steps=61", expect=2)
    assert "optimizer.type" in refused.err


def test_on_cuda_it_neither_strays_from_the_device_nor_waits_for_it(tmp_path, clips):
    options = ["model.dim=64", "optimizer.type=AdamW8bit", "parallel.strategy=fsdp"]
    for steps, ranks in [(2, 1), (4, 2), (6, 1)]:  # each job resumes the one before
        pretend.train(tmp_path, clips, *options, f"train.steps={steps}", ranks=ranks)
    assert torch.uint8 in {tensor.dtype for tensor in runs.tensors(tmp_path).values()}
