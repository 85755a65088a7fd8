import copy
import pickle

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from cineloom import DiffusionTask, UserError
from cineloom.modules.diffusion import FlowMatching
from cineloom.utils.interfaces.components import TextEmbedding
from cineloom.utils.interfaces.data import Bucket

TOKENS, MASK = torch.arange(12.0).view(2, 3, 2), torch.ones(2, 3, dtype=torch.bool)
RICH = TextEmbedding(TOKENS, MASK, pooled=TOKENS[:, 0], glyphs=TOKENS[:, :2])


def test_without_further_tensors_it_is_a_named_pair():
    tokens, mask = text = TextEmbedding(TOKENS, MASK)
    assert tokens is text[0] is text.tokens is TOKENS and mask is text[-1] is text.mask is MASK
    assert isinstance(text, tuple) and text._fields == ("tokens", "mask") == tuple(text._asdict())
    assert text._replace(mask=None) == (TOKENS, None) == TextEmbedding(tokens=TOKENS)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: TextEmbedding.join([text.row(0), text.row(1)]),
        lambda text: text._replace(mask=MASK),
        lambda text: pickle.loads(pickle.dumps(text)),
        copy.deepcopy,
        lambda text: default_collate([text.map(lambda t: t[0]), text.map(lambda t: t[1])]),
    ],
)
def test_further_tensors_stay_with_it(change):
    torch.testing.assert_close(change(RICH)._asdict(), RICH._asdict())


def test_every_tensor_is_moved_and_pinned(monkeypatch):
    for moved in (RICH.to("meta"), tree_map_only(torch.Tensor, lambda t: t.to("meta"), RICH)):
        assert [tensor.is_meta for tensor in moved._asdict().values()] == [True] * 4
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 1)
    torch.testing.assert_close(
        pin_memory({"text": RICH})["text"]._asdict(), RICH.map(lambda t: t + 1)._asdict()
    )


class Lengths:
    """Every value is the text's length."""

    def __init__(self, name="pooled"):
        self.name = name

    def __call__(self, texts):
        lengths = torch.tensor([[float(len(text))] for text in texts])
        tokens = lengths[..., None].expand(-1, 3, 2)
        return TextEmbedding(tokens, **{self.name: lengths, "glyphs": tokens[:, :2]})


class Pooled(torch.nn.Module):
    def forward(self, x, t, y, pooled, glyphs):
        assert torch.equal(y[:, 0, :1], pooled) and torch.equal(y[:, :2], glyphs)
        return pooled[..., None, None, None].expand_as(x)


class Plain(torch.nn.Module):
    def forward(self, x, t, y):
        return y[:, :1, :1, None, None].expand_as(x)


def prepared(model, embedder):
    torch.manual_seed(0)
    task = DiffusionTask(
        model, None, embedder, FlowMatching(), [Bucket(1, 8, 2, 2)], torch.device("cpu"), 0.5, "-"
    )
    batch = {"video": torch.zeros(32, 1, 2, 2, 3).byte(), "caption": ["abc"] * 32, "fps": torch.ones(32)}
    return task, *task.prepare(model, batch)


def test_networks_with_different_inputs_see_the_same_captions_dropped():
    task, latents, context = prepared(Pooled(), Lengths())
    ours, theirs = (task.denoiser(network, context)(latents, None) for network in (task.model, Plain()))
    assert torch.equal(ours, theirs) and ours.unique().tolist() == [1, 3]


def test_guidance_steers_away_from_all_of_the_null_text():
    task, latents, context = prepared(Pooled().eval(), Lengths())
    assert task.denoiser(task.model, context, guidance=4)(latents, None).unique().tolist() == [
        1 + 4 * (3 - 1)
    ]


@pytest.mark.parametrize(("name", "message"), [("fps", "another input's name"), ("pool", "needs pooled")])
def test_a_name_that_cannot_reach_the_model_is_refused(name, message):
    task, _, context = prepared(Pooled(), Lengths(name))
    with pytest.raises(UserError, match=message):
        task.denoiser(task.model, context)
