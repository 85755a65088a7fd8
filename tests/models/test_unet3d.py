import json
import zlib

import numpy as np
import pytest
import torch
from support import pretrained
from torch.utils.flop_counter import FlopCounterMode

import cineloom
from cineloom.modules.models.layers import linear_chains
from cineloom.modules.models.unet3d import attention as unet_attention
from cineloom.modules.models.unet3d.layers import TemporalConv
from cineloom.modules.models.unet3d.unet import UNet3D
from cineloom.utils.registry import MODEL
from cineloom.utils.weights import match_state


@pytest.fixture(scope="module")
def full_size():
    with torch.device("meta"):
        return MODEL.build({"type": "UNet3D"})


def recorded_weight(name, shape):
    n = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        return n / np.sqrt(np.prod(shape[1:]))
    return 1 + 0.1 * n if name.endswith("weight") else 0.1 * n


@pytest.fixture(scope="module")
def recorded_model(outside_data):
    recorded = json.loads((outside_data / "vgen" / "unet_small.json").read_text())
    model = MODEL.build({"type": "UNetSD_T2VBase", **recorded["args"]})
    state = {name: torch.tensor(recorded_weight(name, shape)) for name, shape in recorded["shapes"].items()}
    model.load_state_dict(match_state(model, state, "unet_small"))
    return model.eval()


@pytest.mark.parametrize("kind", ["video", "image"])
def test_output_and_input_gradient_match_vgen(recorded_model, outside_data, kind):
    with np.load(outside_data / "vgen" / "unet_small.npz") as arrays:
        names = ("x", "t", "y", "fps", "out", "grad_x")
        x, t, y, fps, expected, expected_grad = (torch.from_numpy(arrays[f"{kind}_{name}"]) for name in names)
    out = recorded_model(x.requires_grad_(), t, y=y, fps=fps)
    (grad,) = torch.autograd.grad(out.square().mean(), x)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
    # The gradient is small, so its tolerance is relative to its largest value.
    torch.testing.assert_close(grad, expected_grad, atol=1e-4 * expected_grad.abs().max().item(), rtol=0)


def test_defaults_give_the_published_size(full_size):
    assert sum(p.numel() for p in full_size.parameters()) == 1_411_233_860
    assert len(full_size.state_dict()) == 1480


def test_names_and_shapes_translate_to_vgens_and_back(full_size, outside_data):
    shapes = json.loads((outside_data / "vgen" / "unet_1.4b_shapes.json").read_text())
    exported = UNet3D.rename_to_vgen(full_size.state_dict())
    assert {name: list(tensor.shape) for name, tensor in exported.items()} == shapes
    assert list(full_size.rename_foreign(exported)) == list(full_size.state_dict())


def test_renaming_keeps_our_names_and_inverts_the_export(full_size):
    state = full_size.state_dict()
    exported = UNet3D.rename_to_vgen(state)
    assert "input_blocks.1.0.temopral_conv.conv2.3.weight" in exported
    assert list(full_size.rename_foreign(state)) == list(full_size.rename_foreign(exported)) == list(state)


@pytest.mark.parametrize("frames", [1, 2, 5])
def test_temporal_convolution_equals_a_3d_one(frames):
    conv, x = TemporalConv(4), torch.randn(2, 4, frames, 3, 2)
    expected = torch.nn.Conv3d.forward(conv, x)
    torch.testing.assert_close(conv(x.flatten(3)), expected.flatten(3))


@pytest.mark.parametrize("frames", [1, 4])
@pytest.mark.parametrize("max_heads", [unet_attention.MAX_HEADS, 3])
def test_temporal_attention_equals_plain_attention_per_pixel(frames, max_heads, monkeypatch):
    monkeypatch.setattr(unet_attention, "MAX_HEADS", max_heads)
    temporal, plain = unet_attention.TemporalAttention(16, 8), unet_attention.Attention(16, 8)
    plain.load_state_dict(temporal.state_dict())
    x = torch.randn(2, frames, 5, 16)
    expected = torch.stack([plain(pixel) for pixel in x.unbind(2)], dim=2)
    torch.testing.assert_close(temporal(x), expected)


def test_temporal_attention_can_be_left_out():
    model = UNet3D(dim=32, dim_mult=(1,), num_res_blocks=1, head_dim=16, temporal_attention=False)
    assert not any(isinstance(m, unet_attention.TemporalTransformer) for m in model.modules())
    assert model(torch.randn(1, 4, 2, 3, 3), torch.tensor([5])).shape == (1, 4, 2, 3, 3)


@pytest.mark.parametrize("frames", [1, 3])
def test_joining_linear_layers_saves_work_and_changes_no_output_or_gradient(frames, monkeypatch):
    torch.manual_seed(0)
    block = pretrained.shaken(unet_attention.TemporalTransformer(32, 16, 96).double())
    x = torch.randn(2 * frames, 32, 12, 12, dtype=torch.float64, requires_grad=True)

    def passes():
        with FlopCounterMode(display=False) as counter:
            block(x.detach(), batch=2)
        out = block(x, batch=2)
        gradients = torch.autograd.grad(out.square().sum(), [x, *block.parameters()], materialize_grads=True)
        return (out, gradients), counter.get_total_flops()

    joined, less = passes()
    for module in (linear_chains, unet_attention):
        monkeypatch.setattr(module, "is_plain", lambda layer: False)
    apart, more = passes()
    torch.testing.assert_close(joined, apart)
    assert less < 0.85 * more


SMALL = {"in_dim": 1, "dim": 32, "context_dim": 8, "dim_mult": (1,), "num_res_blocks": 1, "head_dim": 16}


def test_pooled_text_steers_without_cross_attention_and_ignores_padding():
    model = UNet3D(**SMALL, pooled_text=True).eval()
    for name, parameter in model.named_parameters():
        if "proj_out" not in name:  # the transformers stay switched off
            torch.nn.init.normal_(parameter, std=0.1)
    x, t, y = torch.randn(1, 1, 2, 4, 4), torch.tensor([5]), torch.randn(1, 3, 8)
    y.requires_grad_(True)
    model(x, t, y, y_mask=torch.tensor([[True, True, False]])).square().sum().backward()
    assert y.grad[0].abs().sum(dim=1).bool().tolist() == [True, True, False]


def test_pooled_text_is_not_exported_to_diffusers():
    with pytest.raises(cineloom.UserError, match=r"model\.pooled_text: diffusers"):
        UNet3D(**SMALL, pooled_text=True).to_diffusers()
