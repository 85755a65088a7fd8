import copy
import math

import pytest
import torch
from torch import nn

from cineloom.engine.distributed import matrices
from cineloom.engine.distributed.matrices import Layout, SharedMatrices, cost, share_out, working_bytes
from cineloom.engine.optim.hidden import describe_split, hidden_matrices
from cineloom.engine.optim.muon import CLOSING, RAISING, orthogonalise
from cineloom.engine.optim.optimizers import muon, state_bytes
from cineloom.engine.setup.lora import add_adapters
from cineloom.modules.autoencoders.kl import AutoencoderKL
from cineloom.modules.models.dit.video_dit import VideoDiT
from cineloom.modules.models.text.inflector import InflectionTransformer
from cineloom.modules.models.unet3d.unet import UNet3D
from cineloom.utils.config import Config
from cineloom.utils.errors import UserError
from cineloom.utils.interfaces.components import Model

MUON = {"type": "Muon"}
SHAPES = [(12, 12), (12, 12), (40, 6), (6, 40), (9, 11), (2, 2), (8, 3, 3, 3), (8, 5, 1)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def by_the_formula(matrix, iterations):
    """Each polynomial applied to the singular values themselves, in float64."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.pow(4).sum() ** 0.25
    for a, b, c in [RAISING] * (iterations - 2) + [*CLOSING]:
        s = a * s + b * s**3 + c * s**5
    return (u * s @ vh).float()


def with_singular_values(values, rows, columns):
    u, v = (torch.linalg.qr(torch.randn(side, len(values)))[0] for side in (rows, columns))
    return (u * values @ v.T)[None]


@pytest.mark.parametrize(("iterations", "values_a_round"), [(2, 10**6), (3, 10**6), (4, 250), (7, 1)])
def test_matrices_follow_the_formula_and_the_rest_follows_adamw(monkeypatch, iterations, values_a_round):
    monkeypatch.setattr(matrices, "ROUND", values_a_round)
    weights = [nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    weights[-2].data = weights[-2].data.contiguous(memory_format=torch.channels_last)
    others = [nn.Parameter(torch.randn(shape)) for shape in [(7,), (5, 4)]]
    expected, twins = [w.detach().clone() for w in weights], copy.deepcopy(others)
    momenta, rates = [0] * len(weights), [0.2] * 3 + [0.06] * 5
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}
    groups = [{"params": [*others, *weights[:3]]}, {"params": weights[3:], "lr": 0.03}]
    own = {"momentum": 0.7, "iterations": iterations, "matrix_lr_factor": 2}
    ours = muon(groups, **settings, **own, hidden_matrices=SharedMatrices(weights))
    adamw = torch.optim.AdamW(twins, **settings)
    for _ in range(3):
        for parameter, twin in zip(others, twins, strict=True):
            parameter.grad = twin.grad = torch.randn_like(twin)
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        ours.step()
        adamw.step()
        for index, (weight, rate) in enumerate(zip(weights, rates, strict=True)):
            momenta[index] = 0.7 * momenta[index] + weight.grad
            direction = (weight.grad + 0.7 * momenta[index]).flatten(1)
            update = 0.2 * math.sqrt(max(direction.shape)) * by_the_formula(direction, iterations)
            expected[index] = expected[index] * (1 - rate * 0.2) - rate * update.view(weight.shape)
    torch.testing.assert_close([*weights, *others], [*expected, *twins], rtol=0, atol=2e-5)


@pytest.mark.parametrize("shape", [(48, 64), (128, 32)])
def test_its_updates_are_near_those_of_torchs_muon_and_have_adamws_size(shape):
    """Both only come near the orthogonal matrix, each with its own polynomials."""
    mine, theirs = (nn.Parameter(torch.zeros(shape)) for _ in range(2))
    ours = muon([{"params": [mine]}], lr=1)
    peer = torch.optim.Muon([theirs], lr=1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for step in range(4):
        mine.grad = theirs.grad = torch.randn(shape)
        ours.step()
        peer.step()
        assert step or mine.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.1)
    assert torch.cosine_similarity(mine.flatten(), theirs.flatten(), dim=0) > 0.98


@pytest.mark.parametrize("shape", [(32, 32), (32, 200), (200, 32)])
@pytest.mark.parametrize("iterations", [2, 3, 4, 5, 8])
def test_singular_values_end_near_one_at_any_scale(shape, iterations):
    values = torch.cat([torch.ones(1), torch.logspace(-0.6, -iterations * math.log10(4), 31) * 1.1])
    for scale in (1e-6, 1, 1e12):
        found = torch.linalg.svdvals(
            orthogonalise(with_singular_values(scale * values, *shape), iterations, 1e-8)
        )
        assert (found - 1).abs().max() < 0.16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 2), (32, 32), (32, 200)])
def test_zero_tiny_and_rank_one_matrices_stay_bounded(shape, dtype):
    one = with_singular_values(torch.ones(1), *shape)
    stack = torch.cat([0 * one, 1e-30 * one, one, torch.ones_like(one)]).to(dtype)
    assert orthogonalise(stack.clone(), 4, 1e-8)[1].abs().max() < 1e-12
    found = orthogonalise(stack, 8, 1e-8).float()
    assert not found[0].any() and torch.linalg.svdvals(found).max() < 1.25


def test_a_state_for_other_matrices_is_refused():
    weight = nn.Parameter(torch.ones(3, 3))
    weight.grad = torch.ones(3, 3)
    first, second = (muon([{"params": [weight]}], hidden_matrices=SharedMatrices(h)) for h in ([weight], []))
    first.step()
    with pytest.raises(UserError, match="other hidden matrices"):
        second.load_state_dict(first.state_dict())


def hidden_names(model):
    hidden = set(hidden_matrices(MUON, Model.adapt(model)))
    return {name.removesuffix(".weight") for name, p in model.named_parameters() if p in hidden}


def other_matrices(model):
    matrix_names = {name.removesuffix(".weight") for name, p in model.named_parameters() if p.ndim > 1}
    return matrix_names - hidden_names(model)


def test_the_built_in_networks_keep_only_their_ends_and_tables_from_muon():
    with torch.device("meta"):
        dit = VideoDiT(dim=24, context_dim=24, depth=1, num_heads=2, vocab_size=9, text_depth=1)
        unet = UNet3D(dim=32, dim_mult=(1, 2), num_res_blocks=1, attn_scales=(1,), head_dim=8)
        coder = AutoencoderKL(block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4)
        inflector = InflectionTransformer(dim=8, encoder_layers=1, decoder_layers=1)
    assert other_matrices(dit) == {name for name in other_matrices(dit) if "blocks." not in name}
    assert all("blocks." in name for name in hidden_names(dit))
    assert {name.split(".")[0] for name in other_matrices(unet) - {"input_blocks.0.0"}} == {
        "time_embed",
        "out",
    }
    assert "input_blocks.0.0" in other_matrices(unet)
    ends = {f"{half}.conv_{end}" for half in ("encoder", "decoder") for end in ("in", "out")}
    assert other_matrices(coder) == {f"network.{name}" for name in {*ends, "quant_conv", "post_quant_conv"}}
    assert other_matrices(inflector) == {"characters", "tags", "types", "forms"}


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4))


def test_a_plugin_without_blocks_has_its_middle_layers_hidden():
    layers = {
        "table": nn.Embedding(4, 4),
        "stem": nn.Conv2d(3, 4, 3),
        "tied": nn.Linear(4, 4),
        "norm": nn.LayerNorm((4, 4)),
        "depthwise": nn.Conv2d(4, 4, 3, groups=4),
        "up": nn.ConvTranspose2d(4, 4, 2),
        "gate": nn.Linear(4, 1),
        "frozen": nn.Linear(4, 4).requires_grad_(False),
        "attention": nn.MultiheadAttention(4, 2, add_bias_kv=True),
        "own": Conv1D(),
        "pixels": nn.Conv2d(4, 3, 3),
        "head": nn.Linear(4, 4),
    }
    model = nn.ModuleDict(layers)
    model.tied.weight, model.up.scale_shift = model.table.weight, nn.Parameter(torch.ones(6, 4))
    assert hidden_names(model) == {"up", "attention.in_proj_weight", "attention.out_proj", "own"}
    assert hidden_names(nn.ModuleList(nn.Linear(4, 4) for _ in range(4))) == {"1", "2"}


def test_a_model_may_name_its_own():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model.hidden_matrices = lambda: model[0].parameters()
    assert hidden_names(model) == {"0"}
    assert describe_split(MUON, model) == "16 in 1 hidden matrix and 44 elsewhere"
    assert state_bytes(MUON, model) == 4 * 16 + 8 * 44 and state_bytes({"type": "AdamW"}, model) == 8 * 60
    model.hidden_matrices = lambda: [model[0]]
    with pytest.raises(UserError, match="should give parameters of its own"):
        hidden_names(model)


@pytest.mark.parametrize(("rank", "count"), [(2, 16), (1, 0)])
def test_a_loras_factors_are_hidden_unless_they_are_vectors(rank, count):
    model = VideoDiT(dim=24, context_dim=8, depth=1, num_heads=2)
    add_adapters(model, Config(rank=rank, alpha=2, dropout=0, targets=None), 0)
    assert len(names := hidden_names(model)) == count and all(".lora_" in name for name in names)


@pytest.mark.parametrize("ranks", [1, 3, 8, 64])
def test_a_large_models_work_is_even_and_its_memory_is_bounded(ranks):
    shapes = ([(5120, 5120)] * 8 + [(13824, 5120), (5120, 13824)]) * 40  # Wan's 14B
    weights = [torch.empty(shape, device="meta") for shape in shapes]
    rounds = share_out(weights, ranks)
    assert sorted(id(w) for owned in rounds for own in owned for w in own) == sorted(map(id, weights))
    waited = sum(max(sum(map(cost, own)) for own in owned) for owned in rounds)
    assert waited < 1.25 * sum(map(cost, weights)) / ranks
    assert working_bytes(weights, Layout(shards=ranks), torch.bfloat16) < 1e9
