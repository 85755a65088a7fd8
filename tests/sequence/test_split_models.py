"""Each model's split passes beside its whole ones. Four ranks start once, and go through all cases."""

import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import jobs
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from cineloom import Denoiser, UserError
from cineloom.engine.data.loader import MicroBatch
from cineloom.engine.distributed.mesh import Mesh
from cineloom.engine.distributed.sequence.group import SequenceGroup
from cineloom.engine.distributed.sequence.splitter import Splitter
from cineloom.engine.distributed.world import World
from cineloom.engine.memory.savings import Savings
from cineloom.engine.profiling.flops import FlopTally
from cineloom.engine.setup.lora import add_adapters
from cineloom.modules.families.hunyuan.transformer import HunyuanVideoTransformer
from cineloom.modules.families.hunyuan.v15.transformer import HunyuanVideo15Transformer
from cineloom.modules.families.ltx.transformer import LTXTransformer
from cineloom.modules.families.wan.transformer import WanTransformer
from cineloom.modules.models.dit.video_dit import VideoDiT
from cineloom.utils.config import Config
from cineloom.utils.config.schema import NO_SAVINGS, Train
from cineloom.utils.interfaces.components import Opening, SequenceSplit, Tokens
from cineloom.utils.interfaces.conditions import ConditionShape, Given

CPU, BATCH, TEXT = torch.device("cpu"), 2, 4  # a slice is as long as the text, in both settings
SHAPES = {"depth": ConditionShape(1, (1, 1)), "style": ConditionShape(3, None)}
HEADS = {"num_attention_heads": 4, "attention_head_dim": 6, "out_channels": 4}
HUNYUAN = HEADS | {"num_refiner_layers": 1, "mlp_ratio": 2, "text_embed_dim": 8, "rope_axes_dim": (2, 2, 2)}


class Plugin(Denoiser):
    """Attention with a bias for each head, and no blocks."""

    def __init__(self, attend=F.scaled_dot_product_attention):
        super().__init__()
        self.enter, self.mix, self.leave = nn.Linear(4, 16), Mix(attend), nn.Linear(16, 4)

    def sequence_split(self):
        return SequenceSplit(
            4, [Tokens(self.enter)], [Tokens(self.leave)], [self.mix], [self.mix, self.leave]
        )

    def forward(self, x, t, y=None, **_):
        tokens = x.flatten(2).transpose(1, 2)
        places = torch.arange(tokens.shape[1])
        bias = -torch.arange(4)[:, None, None] * (places[:, None] - places).abs() / 8
        return self.leave(self.mix(self.enter(tokens), bias)).transpose(1, 2).reshape(x.shape)


class Mix(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.qkv, self.dropout, self.attend = nn.Linear(16, 48), nn.Dropout(0.2), attend

    def forward(self, x, bias):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 4)).permute(2, 0, 3, 1, 4)
        return x + self.dropout(self.attend(q, k, v, attn_mask=bias, scale=0.3).transpose(1, 2).flatten(2))


def wan(facts=(), **more):
    config = HEADS | {"in_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "num_layers": 2}
    return WanTransformer(4, 8, network_config=config | more | {"_pipeline": dict(facts)}, conditions=SHAPES)


def ltx():
    config = HEADS | {"in_channels": 4, "cross_attention_dim": 24, "num_layers": 2, "caption_channels": 8}
    return LTXTransformer(4, 8, network_config=config, conditions=SHAPES)


def hunyuan():
    config = HUNYUAN | {"in_channels": 4, "num_layers": 1, "num_single_layers": 2, "pooled_projection_dim": 8}
    return HunyuanVideoTransformer(4, 8, network_config=config, conditions=SHAPES)


def hunyuan15():
    config = HUNYUAN | {"in_channels": 9, "num_layers": 2, "text_embed_2_dim": 8, "image_embed_dim": 8}
    return HunyuanVideo15Transformer(4, 8, network_config=config, conditions=SHAPES)


def first_frame(x):
    return {"opening": Opening(x[:, :, :1].flip(0), torch.randn(BATCH, 3, 8))}


def picture(x):
    text = {"y": torch.randn(BATCH, 512, 8), "y_mask": None}
    return text | {"opening": Opening(x.flip(0), torch.randn(BATCH, 3, 8))}


def glyphs(x):
    return {"glyphs": torch.randn(BATCH, 3, 8), "glyph_mask": torch.tensor([[1, 0, 0], [1, 1, 1]]).bool()}


#: Each model, and what it takes beside the usual.
MODELS = {
    "VideoDiT": (partial(VideoDiT, 4, 4, 8, 24, 2, 4, dropout=0.2, conditions=SHAPES), lambda x: {}),
    "Wan": (wan, lambda x: {}),
    "Wan from a picture": (partial(wan, in_channels=12, image_dim=8, added_kv_proj_dim=24), picture),
    "Wan with both experts": (partial(wan, {"boundary_ratio": 0.5}, patch_size=[1, 2, 2]), lambda x: {}),
    "Wan with a timestep for each token": (partial(wan, {"expand_timesteps": True}), first_frame),
    "LTX": (ltx, lambda x: {}),
    "LTX from a picture": (ltx, first_frame),
    "HunyuanVideo": (hunyuan, lambda x: {"pooled": torch.randn(BATCH, 8)}),
    "HunyuanVideo 1.5": (hunyuan15, lambda x: glyphs(x) | first_frame(x)),
    "a plugin": (Plugin, lambda x: {}),
}
#: The degree, whether every layer has an adapter with dropout, the savings, and the grids of a loss's calls.
SETTINGS = {
    "in halves": (2, False, {"feed_forward_chunks": 2, "activation_checkpointing": "selective"}, [(2, 1, 4)]),
    "in quarters": (4, True, {"activation_checkpointing": "full"}, [(3, 1, 5), (1, 1, 3)]),
}


def gradients(model, more, savings, grids, group):
    """Of each parameter, and the outputs."""
    (splitter := Splitter(group)).wrap(model)
    Savings(Train(steps=1, **NO_SAVINGS | savings), CPU).wrap(model.train())
    torch.manual_seed(1)
    outputs, side = [], model.spatial_multiple
    with splitter.active():
        for frames, rows, columns in grids:
            x, first = torch.randn(BATCH, 4, frames, rows * side, columns * side), torch.tensor([0])
            given = {
                "depth": Given(torch.randn_like(x[:1, :1]), first),
                "style": Given(torch.randn(1, 3), first),
            }
            text = {"y": torch.randn(BATCH, TEXT, 8), "y_mask": torch.arange(TEXT) < torch.tensor([[2], [4]])}
            outputs.append(model(x, torch.tensor([900.0, 100.0]), conditions=given, **text | more(x)))
        sum((output - torch.randn(output.shape)).square().mean() for output in outputs).backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    if group.size > 1:
        dist.all_reduce(flat := parameters_to_vector(found.values()) / group.size, group=group.processes)
        vector_to_parameters(flat, found.values())
    return found | {f"output {number}": output.detach() for number, output in enumerate(outputs)}


def worst_error(build, more, group, judge, is_adapted, savings, grids):
    """The group's rank `judge` also computes the whole clip, and gives the error with its tensor's name."""
    torch.manual_seed(0)
    model = build()
    if is_adapted:
        add_adapters(model, Config(rank=2, alpha=2, dropout=0.2, targets=["*"]), 0)
    for parameter in model.parameters():  # or the gates and the adapters would be zero
        parameter.data += 0.1 * torch.randn(parameter.shape)
    whole = copy.deepcopy(model) if group.rank == judge else None
    found = gradients(model, more, savings, grids, group)
    if whole is None:
        return None
    expected = gradients(whole, more, savings, grids, SequenceGroup())
    assert found.keys() == expected.keys()
    least = 0.1 * torch.stack([value.norm() for value in expected.values()]).median()
    return max((((found[k] - v).norm() / max(v.norm(), least)).item(), k) for k, v in expected.items())


def compare_all(arguments):
    dist.init_process_group("gloo")
    world, errors = World(CPU, dist.get_rank(), 4), {}
    groups = {degree: SequenceGroup.connect(Mesh(4).split(degree), world) for degree in (2, 4)}
    for how, (degree, *settings) in SETTINGS.items():
        for number, name in list(enumerate(MODELS))[world.rank // degree :: 4 // degree]:
            if error := worst_error(*MODELS[name], groups[degree], number % degree, *settings):
                errors[f"{name} {how}"] = error
    Path(arguments[0], f"{world.rank}.json").write_text(json.dumps(errors))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("errors")
    jobs.run(folder, ranks=4, main=compare_all, env={"GLOO_SOCKET_IFNAME": "lo"})
    return {case: error for file in folder.iterdir() for case, error in json.loads(file.read_text()).items()}


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_equal_those_of_the_whole_clip(name, errors):
    found = {how: errors[f"{name} {how}"] for how in SETTINGS}
    assert all(error < 1e-4 for error, _ in found.values()), found


@pytest.mark.parametrize(
    ("attend", "complaint"),
    [
        (
            lambda q, k, v, **_: (q @ k.mT).softmax(-1) @ v,
            "Mix must use torch's scaled_dot_product_attention",
        ),
        (partial(F.scaled_dot_product_attention, dropout_p=0.1), "cannot have dropout of its own"),
    ],
    ids=["by hand", "with dropout"],
)
def test_attention_that_would_differ_from_the_whole_clips_is_refused(attend, complaint):
    (splitter := Splitter(SequenceGroup(2))).wrap(model := Plugin(attend))
    inputs = torch.randn(1, 4, 1, 2, 2), torch.ones(1)
    assert model(*inputs).shape == inputs[0].shape  # as a hook may call it, on one rank
    with splitter.active(), pytest.raises(UserError, match=complaint):
        model(*inputs)


@pytest.mark.parametrize("register", [nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook])
@pytest.mark.parametrize("when", ["as it is built", "in the loss"])
def test_a_tasks_hook_for_a_blocks_tokens_is_refused(when, register):
    model, seen = VideoDiT(4, 4, 8, 24, 2, 4), []
    watch = partial(register, model.blocks[1].feed_forward, lambda *call: seen.append(call))
    if when == "as it is built":
        watch()
    (splitter := Splitter(SequenceGroup(2))).wrap(model)
    with splitter.active(), pytest.raises(UserError, match="forward hook in a DiTBlock"):
        if when == "in the loss":
            watch()
        model(torch.randn(1, 4, 1, 4, 4), torch.ones(1))
    assert not seen


def test_a_rank_counts_its_share_of_the_arithmetic():
    def flops(degree):
        (splitter := Splitter(SequenceGroup(degree))).wrap(model := VideoDiT(4, 4, 8, 24, 2, 4))
        with splitter.active(), (tally := FlopTally()).of(MicroBatch(0, None, [], None)):
            model(torch.randn(1, 4, 1, 32, 32), torch.ones(1))
        return tally.take()

    assert flops(4) == pytest.approx(flops(1) / 4, rel=0.05)
