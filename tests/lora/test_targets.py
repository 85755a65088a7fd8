import copy

import pytest
import torch
from support.pretrained import shaken
from torch import nn

from cineloom.engine.setup.lora import DOWN, UP, add_adapters, merged_state, target_layers
from cineloom.modules.models.dit.video_dit import VideoDiT
from cineloom.modules.models.unet3d.unet import UNet3D
from cineloom.utils.config import Config
from cineloom.utils.errors import UserError


def unet():
    sizes = {"dim": 32, "dim_mult": [1, 2], "num_res_blocks": 1, "attn_scales": [1], "num_heads": 2}
    return UNet3D(in_dim=3, context_dim=8, head_dim=8, **sizes)


def dit():
    return VideoDiT(in_dim=3, context_dim=8, dim=24, depth=2, num_heads=2)


def settings(targets=None):
    return Config(rank=2, alpha=3, dropout=0.0, targets=targets)


def test_the_default_targets_are_the_attention_projections():
    assert {name.rpartition(".")[2] for name in target_layers(unet(), None)} == {
        "to_q",
        "to_k",
        "to_v",
        "to_out",
    }


def test_without_attention_the_default_is_every_layer_that_merges_exactly():
    model = nn.Sequential(
        nn.Conv3d(2, 2, 3),
        nn.Conv2d(2, 2, 3, groups=2),
        nn.Conv2d(2, 2, 3, dilation=2),
        nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"),
        nn.MultiheadAttention(2, 1),
        nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        *(nn.Linear(2, 2) for _ in range(3)),
    )
    model[7].weight = model[6].weight
    assert target_layers(model, None) == ["0", "8"]


def test_a_target_is_whole_parts_of_a_name_and_may_have_wildcards():
    layers = {name: nn.Linear(2, 2) for name in ("q", "qk", "k")}
    model = nn.ModuleDict({"a": nn.ModuleDict(layers), "b": nn.ModuleDict(copy.deepcopy(layers))})
    assert target_layers(model, ["q"]) == ["a.q", "b.q"]
    assert target_layers(model, ["b.k", "a.q*"]) == ["a.q", "a.qk", "b.k"]
    assert target_layers(model, ["b"]) == ["b.q", "b.qk", "b.k"]


def test_a_class_name_selects_the_layers_within():
    model = unet()
    parents = {name.rpartition(".")[0] for name in target_layers(model, ["TemporalAttention"])}
    assert parents == {name for name, m in model.named_modules() if type(m).__name__ == "TemporalAttention"}
    assert parents


def test_layers_with_a_forward_of_their_own_are_never_targets():
    model = unet()
    assert {type(model.get_submodule(name)) for name in target_layers(model, ["proj_in"])} == {nn.Linear}
    temporal = next(name for name, layer in model.named_modules() if isinstance(layer, nn.Conv3d))
    with pytest.raises(UserError, match="has no layer that can be adapted"):
        target_layers(model, [temporal])


def test_a_target_that_matches_nothing_is_refused_beside_ones_that_do():
    with pytest.raises(UserError, match=r"'to_outt' matches no layer of UNet3D\. Did you mean 'to_out'"):
        target_layers(unet(), ["to_q", "to_outt"])


@pytest.mark.parametrize("make", [unet, dit])
@torch.no_grad()
def test_adapters_start_without_effect_and_merge_without_changing_the_output(make):
    torch.manual_seed(0)
    base = shaken(make())
    inputs = torch.randn(2, 3, 2, 8, 8), torch.tensor([3, 700]), torch.randn(2, 5, 8)
    add_adapters(adapted := copy.deepcopy(base), settings(["*"]), seed=0)
    torch.testing.assert_close(adapted(*inputs), base(*inputs))

    state = adapted.state_dict()
    assert all(name.endswith((DOWN, UP)) for name in state)
    assert state.keys() == {name for name, p in adapted.named_parameters() if p.requires_grad}
    for tensor in state.values():
        tensor.normal_(std=0.1)
    assert (adapted(*inputs) - base(*inputs)).abs().max() > 0.05
    base.load_state_dict(merged_state(base.state_dict(), state, alpha=3), strict=False)
    torch.testing.assert_close(base(*inputs), adapted(*inputs), atol=1e-4, rtol=0)


def test_initial_values_follow_from_the_seed_and_the_layer_alone():
    def initial(seed, targets):
        add_adapters(model := unet(), settings(targets), seed)  # each base has other random weights
        return {name: t for name, t in model.state_dict().items() if name.endswith(f"to_v{DOWN}")}

    first = initial(1, ["to_v"])
    torch.testing.assert_close(initial(1, None), first, atol=0, rtol=0)
    assert not any(tensor.equal(first[name]) for name, tensor in initial(2, ["to_v"]).items())
    assert len({tensor.sum().item() for tensor in first.values()}) == len(first)
