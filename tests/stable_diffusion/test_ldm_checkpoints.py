"""The autoencoder of a Stable Diffusion checkpoint."""

import pytest
import torch
from safetensors.torch import save_file
from support import pretrained

import cineloom
from cineloom import UserError


def build(path):
    return cineloom.AUTO_ENCODER.build({"type": "AutoencoderKL", "pretrained": str(path)})


@pytest.fixture(scope="module")
def network():
    return pretrained.shaken(pretrained.vae(channels=(32, 64, 32), layers=2, latent_channels=3))


@pytest.mark.parametrize("name", ["whole.ckpt", "whole.safetensors", "bare.safetensors"])
def test_the_architecture_and_every_weight_come_from_the_file(network, tmp_path, name):
    path = tmp_path / name
    if name == "whole.ckpt":
        pretrained.write_ldm_checkpoint(path, network)
    elif name == "whole.safetensors":
        save_file(pretrained.ldm_state(network), path)
    else:
        save_file(pretrained.ldm_state(network, prefix="") | {"loss.logvar": torch.zeros(1)}, path)
    ours = build(path)
    torch.testing.assert_close(ours.network.state_dict(), network.state_dict(), atol=0, rtol=0)
    assert ours.scale.item() == pytest.approx(0.18215)
    with torch.device("meta"):
        planned = build(path)
    assert (planned.latent_channels, planned.spatial_compression) == (3, 4)
    assert all(parameter.is_meta for parameter in planned.parameters())


def test_tensors_that_do_not_fit_are_named(network, tmp_path):
    state = pretrained.ldm_state(network)
    del state["first_stage_model.decoder.conv_in.bias"]
    save_file(state, tmp_path / "short.safetensors")
    with pytest.raises(UserError, match=r"1 missing: decoder\.conv_in\.bias"):
        build(tmp_path / "short.safetensors")
    save_file(
        state | {"first_stage_model.encoder.down.1.attn.0.q.bias": torch.ones(1)}, tmp_path / "a.safetensors"
    )
    with pytest.raises(UserError, match=r"attention outside the middle block \(encoder\.down\.1\.attn"):
        build(tmp_path / "a.safetensors")
    save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match="1 unexpected: other"):
        build(tmp_path / "other.safetensors")
