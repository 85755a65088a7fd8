"""What both denoisers promise to tasks and to the engine."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from cineloom.modules import models  # noqa: F401
from cineloom.utils.errors import UserError
from cineloom.utils.registry import MODEL

SHARED = {"in_dim": 3, "context_dim": 8, "dim": 32, "num_heads": 2, "use_fps_condition": True, "dropout": 0}
SPECS = {
    "VideoDiT": {"depth": 2, "patch_size": [2, 2, 2]},
    "UNet3D": {"dim_mult": [1, 2], "num_res_blocks": 1, "head_dim": 16, "attn_scales": [0.5]},
}


def build(name, **changes):
    return MODEL.build({"type": name, **SHARED, **SPECS[name], **changes})


def as_if_trained(model):
    """Switch on the branches that start at zero."""
    for parameter in model.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.05)
    return model


def inputs(frames=4, height=4, width=6):
    return {
        "x": torch.randn(2, 3, frames, height, width),
        "t": torch.tensor([3, 900]),
        "y": torch.randn(2, 5, 8),
        "fps": torch.tensor([8, 16]),
        "y_mask": torch.arange(5) < torch.tensor([[2], [5]]),
    }


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", params=SPECS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    torch.manual_seed(0)
    return as_if_trained(build(name))


@pytest.mark.parametrize("size", [(1, 2, 2), (3, 4, 2), (4, 2, 8)])
def test_output_has_the_inputs_size(name, size):
    assert build(name, out_dim=5)(**inputs(*size)).shape == (2, 5, *size)


def test_a_new_model_predicts_zero(name):
    assert not build(name)(**inputs()).any()


@pytest.mark.parametrize("frames", [1, 3])
def test_a_prediction_does_not_depend_on_its_batch(model, frames):
    batch = inputs(frames)
    alone = [model(**{key: value[i : i + 1] for key, value in batch.items()}) for i in range(2)]
    torch.testing.assert_close(model(**batch), torch.cat(alone), atol=1e-4, rtol=0)


@pytest.mark.parametrize("key", ["t", "y", "fps"])
def test_each_condition_changes_the_prediction(model, key):
    batch = inputs()
    assert (model(**batch) - model(**batch | {key: batch[key].flip(0)})).abs().max() > 1e-3


def test_frames_see_each_other_and_their_order(model):
    batch = inputs(frames=4)
    swapped = model(**batch | {"x": batch["x"].roll(2, dims=2)}).roll(2, dims=2)
    assert (model(**batch) - swapped).abs().max() > 1e-3


def test_timesteps_may_be_floats(model):
    batch = inputs()
    assert torch.equal(model(**batch), model(**batch | {"t": batch["t"].float()}))
    assert not torch.equal(model(**batch), model(**batch | {"t": batch["t"] + 0.5}))


def test_masked_text_is_as_good_as_absent(model):
    batch = inputs()
    x, t, y = batch["x"], batch["t"], batch["y"]
    padded = torch.cat([y, torch.full_like(y, torch.nan)], dim=1)
    mask = (torch.arange(10) < 5).expand(2, -1)
    torch.testing.assert_close(model(x, t, padded, y_mask=mask), model(x, t, y), atol=1e-4, rtol=0)
    torch.testing.assert_close(model(x, t, padded, y_mask=mask & False), model(x, t), atol=1e-4, rtol=0)


def test_a_video_batch_reaches_every_parameter(model):
    gradients = torch.autograd.grad(model(**inputs()).square().mean(), list(model.parameters()))
    assert all(gradient.any() for gradient in gradients)


def test_dropout_acts_only_in_training(name):
    model, batch = as_if_trained(build(name, dropout=0.5)), inputs()
    assert not torch.equal(model(**batch), model(**batch))
    assert torch.equal(model.eval()(**batch), model(**batch))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("frames", [1, 2])
def test_autocast_stays_close_to_float32(model, dtype, frames):
    batch = inputs(frames)
    with torch.autocast("cpu", dtype):
        out = model(**batch)
    (gradient,) = torch.autograd.grad(out.float().square().mean(), next(model.parameters()))
    expected = model(**batch)
    assert (out - expected).norm() < 0.1 * expected.norm()
    assert gradient.isfinite().all()


def test_weights_and_inputs_may_be_cast_to_bfloat16(model):
    batch = inputs(frames=2)
    out = copy.deepcopy(model).bfloat16()(**batch | {"x": batch["x"].bfloat16()})
    assert out.dtype == torch.bfloat16
    assert (out - model(**batch)).norm() < 0.1 * out.float().norm()


@pytest.mark.parametrize("frames", [1, 4])
def test_blocks_run_once_in_order_and_alone_touch_their_parameters(model, frames):
    model, batch, calls = copy.deepcopy(model), inputs(frames), []
    expected, blocks = model(**batch), model.repeated_blocks()
    owned = [id(p) for block in blocks for p in block.parameters()]
    assert len(owned) == len(set(owned))
    values = {block: copy.deepcopy(block.state_dict()) for block in blocks}

    def gather(block, arguments):
        block.load_state_dict(values[block])

    def release(block, arguments=None, output=None):
        calls.append((block, type(output)))
        for parameter in block.parameters():
            nn.init.constant_(parameter, torch.nan)

    for block in blocks:
        release(block)
        block.register_forward_pre_hook(gather)
        block.register_forward_hook(release)
    calls.clear()
    assert torch.equal(model(**batch), expected)
    assert calls == [(block, torch.Tensor) for block in blocks]


def test_blocks_can_be_recomputed(model):
    recomputing, batch = copy.deepcopy(model), inputs()
    for block in recomputing.repeated_blocks():
        block.forward = lambda *args, forward=block.forward: checkpoint(forward, *args, use_reentrant=False)
    gradients = [torch.autograd.grad(m(**batch).sum(), list(m.parameters())) for m in (model, recomputing)]
    torch.testing.assert_close(*gradients)


def test_resetting_each_module_of_a_meta_model_equals_plain_construction(name):
    with torch.device("meta"):
        lazy = build(name)
    plain = build(name)
    assert lazy.meta_init
    for module, twin in zip(lazy.modules(), plain.modules(), strict=True):
        assert not module._buffers
        assert not any(isinstance(value, torch.Tensor) for value in vars(module).values())
        if not any(True for _ in module.parameters(recurse=False)):
            continue
        assert not list(module.children())  # so a reset cannot reach another module's parameters
        for parameter in module.to_empty(device="cpu", recurse=False).parameters():
            nn.init.constant_(parameter, torch.nan)
        module.reset_parameters()
        for ours, theirs in zip(module.parameters(), twin.parameters(), strict=True):
            if theirs.unique().numel() == 1:
                assert torch.equal(ours, theirs)
            else:
                assert 0.5 < ours.std() / theirs.std() < 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 3, 2, 4, 5)}, "multiples of 2, got 5x4"),
        ({"x": torch.zeros(2, 4, 2, 4, 4)}, r"model\.in_dim"),
        ({"x": torch.zeros(2, 3, 4, 4)}, "frames, height, width"),
        ({"y": torch.zeros(2, 5, 9)}, r"model\.context_dim"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(model, change, message):
    assert model.spatial_multiple == 2
    with pytest.raises(UserError, match=message):
        model(**inputs() | change)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("VideoDiT", "num_heads", 3),
        ("VideoDiT", "num_heads", 8),
        ("VideoDiT", "patch_size", [2, 2]),
        ("VideoDiT", "dropout", 1),
        ("UNet3D", "dim", 48),
        ("UNet3D", "head_dim", 24),
        ("UNet3D", "dim_mult", []),
        ("UNet3D", "attn_scales", [0.3]),
        ("UNet3D", "attn_scales", [2]),
    ],
)
def test_impossible_arguments_name_their_key(kind, key, value):
    with pytest.raises(UserError, match=rf"^model\.{key}: "):
        build(kind, **{key: value})
