"""Tiled autoencoding."""

import pytest
import torch
from support import jobs, pretrained, runs
from support.data import PLUGINS
from torch import nn

from cineloom import AUTO_ENCODER


def pointwise(network):
    """Without its view of neighbouring latents, an autoencoder gives the same in tiles as whole."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.GroupNorm):
            network.set_submodule(name, nn.Identity())
        elif name.endswith((".to_out.0", ".proj")):
            layer.weight.zero_()
        elif isinstance(layer, nn.Conv2d | nn.Conv3d) and layer.weight.shape[-1] == 3:
            tap = 0 if layer.stride[-1] == 2 else 1  # a strided one is padded only at the far side
            kept = layer.weight[..., tap, tap].clone()
            layer.weight.zero_()[..., tap, tap] = 3 * kept


def write(kind, folder):
    from diffusers import AutoencoderKLWan

    if kind == "kl":
        pretrained.vae().save_pretrained(folder)
        return "AutoencoderKL"
    options = {"base_dim": 4, "z_dim": 2, "num_res_blocks": 1, "dim_mult": [1, 1, 1, 1]}
    options |= {"latents_mean": [0, 0], "latents_std": [1, 1]}
    if kind == "shallow wan":  # its config still claims a compression of 8
        options |= {"dim_mult": [1, 1, 1], "temperal_downsample": [True, True]}
    if kind == "patched wan":
        options |= {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    AutoencoderKLWan(**options).save_pretrained(folder)
    return "AutoencoderKLWan"


@pytest.mark.parametrize("kind", ["kl", "wan", "shallow wan", "patched wan"])
@torch.no_grad()
def test_tiles_have_their_size_and_land_in_their_places(kind, tmp_path):
    auto_encoder = AUTO_ENCODER.build({"type": write(kind, tmp_path), "pretrained": str(tmp_path)})
    pointwise(auto_encoder.network)
    step, sides = auto_encoder.spatial_compression, {"encoder": [], "decoder": []}
    pixels = torch.rand(1, 3, 5, 7 * step, 13 * step) * 2 - 1
    encoded = auto_encoder.encode(pixels)
    latents = torch.randn_like(encoded.chunk(2, dim=1)[0])
    decoded = auto_encoder.decode(latents)

    auto_encoder.network.encoder.register_forward_hook(lambda _, x, y: sides["encoder"].append(y.shape[-1]))
    auto_encoder.network.decoder.register_forward_hook(
        lambda _, x, y: sides["decoder"].append(x[0].shape[-1])
    )
    auto_encoder.tile_size = 2 * auto_encoder.tile_multiple
    torch.testing.assert_close(auto_encoder.encode(pixels), encoded, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(auto_encoder.decode(latents), decoded, atol=1e-3, rtol=1e-3)
    assert max(sides["encoder"]) == max(sides["decoder"]) == auto_encoder.tile_size // step


@pytest.fixture(scope="module")
def kl(tmp_path_factory):
    write("kl", folder := tmp_path_factory.mktemp("kl"))
    return f"auto_encoder={{type: AutoencoderKL, pretrained: {folder}}}"


def test_tiled_latents_are_cached_apart(tmp_path, clips, kl):
    def fill(*overrides):
        arguments = runs.train_arguments(tmp_path / "run", clips, kl, "data.cache=auto", *overrides)
        return jobs.run("cache", *arguments).out.strip()

    assert fill("train.tile_size=8") == fill() == "encoded 12, reused 0"
    assert fill("train.tile_size=8") == "encoded 0, reused 12"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("auto_encoder=null", "there is no frozen autoencoder"),
        ("auto_encoder={type: TinyEncoder}", "TinyEncoder cannot work in tiles"),
        (None, "should be a multiple of 8, such as 16, got 14"),
    ],
)
def test_a_tile_size_that_cannot_apply_is_refused(tmp_path, clips, kl, override, message):
    arguments = runs.train_arguments(tmp_path / "run", clips, PLUGINS, override or kl, "train.tile_size=14")
    assert f"train.tile_size: {message}" in jobs.run("train", *arguments, expect=2).err
