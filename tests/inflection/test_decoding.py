import itertools
import math

import pytest
import torch

from cineloom import MODEL, TASK
from cineloom.modules.datasets.inflection.examples import vocabulary_of
from cineloom.modules.datasets.inflection.files import parse_inputs
from cineloom.modules.models.text.alphabet import END
from cineloom.modules.models.text.search import beam_search

CPU = torch.device("cpu")


def examples(text):
    return [row.example for row in parse_inputs(text, "input")]


WORDS = examples("a b c <N> <PL>\nc <V>\nb a a b c a <N> # c a <V>\na ø b <PL>")


def inflector(copy):
    torch.manual_seed(0)
    spec = {"type": "InflectionTransformer", "dim": 16, "hidden_dim": 32, "encoder_layers": 1, "copy": copy}
    return MODEL.build(spec | {"decoder_layers": 2}, vocabulary=vocabulary_of(WORDS[:3])).eval()


def table_search(table, beams, penalty=0.0):
    """`table[item, position, last token]` has the next token's log-probabilities. Token 0 ends."""
    items = torch.arange(len(table))

    def step(tokens, parents):
        nonlocal items
        items = items[parents]
        return table[items, tokens.shape[1] - 1, tokens[:, -1]]

    return beam_search(step, torch.ones(len(table), 1).long(), 0, beams, table.shape[1], penalty)


@pytest.fixture(scope="module")
def table():
    return (2 * torch.randn(20, 4, 3, 3, generator=torch.Generator().manual_seed(0))).log_softmax(3)


def test_a_wide_beam_finds_the_most_likely_sequence(table):
    def likelihood(item, word):
        return sum(table[item, i, a, b] for i, (a, b) in enumerate(itertools.pairwise([1, *word, 0])))

    words = [list(word) for n in range(4) for word in itertools.product((1, 2), repeat=n)]
    best = [max(words, key=lambda word, item=item: likelihood(item, word)) for item in range(len(table))]
    assert table_search(table, 50) == best != table_search(table, 1)


def test_one_beam_is_greedy(table):
    for item, found in enumerate(table_search(table, 1, penalty=1.0)):
        word = [1]
        while len(word) <= 4 and (token := int(table[item, len(word) - 1, word[-1]].argmax())):
            word.append(token)
        assert found == word[1:]


@pytest.mark.parametrize("copy", [False, True])
def test_cached_decoding_equals_the_whole_forward_pass(copy):
    model = inflector(copy)
    for example, found in zip(WORDS, model.inflect(WORDS, 1, 8), strict=True):
        source, target, (unseen,) = model.alphabet.encode([example], CPU)
        written = target[:, :1]
        while (
            written.shape[1] <= 8 and (token := END + int(model(source, written)[0, -1, END:].argmax())) > END
        ):
            written = torch.cat([written, torch.tensor([[token]])], dim=1)
        assert found == model.alphabet.decode(written[0, 1:].tolist(), unseen)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_word_does_not_depend_on_the_rest_of_its_batch(beams):
    model = inflector(copy=True)
    assert model.inflect(WORDS, beams, 8) == [model.inflect([word], beams, 8)[0] for word in WORDS]


def test_the_order_of_tags_is_free_but_their_form_is_not():
    model = inflector(copy=True)

    def scores(line):
        source, target, _ = model.alphabet.encode(examples(line), CPU)
        return model(source, target[:, :1])

    assert torch.equal(scores("a b <N> <PL>"), scores("<PL> a <N> b"))
    assert not torch.allclose(scores("a <N> # b <V>"), scores("a <V> # b <N>"))
    assert scores("a b <N>").exp().sum().item() == pytest.approx(1)


def test_layer_norm_gains_start_at_one():
    norms = [module for module in inflector(copy=False).modules() if isinstance(module, torch.nn.LayerNorm)]
    assert norms and all((norm.weight == 1).all() for norm in norms)


@pytest.mark.parametrize("copy", [False, True])
def test_batches_weighted_by_their_tokens_add_up_to_the_whole(copy):
    task = TASK.build({"type": "inflection"}, model=inflector(copy), device=CPU)
    batch = [type(word)(word.sources, (*word.characters, "ß")) for word in WORDS]
    parts = sum(task.weight(part) * task.loss(task.model, part) for part in (batch[:1], batch[1:]))
    whole = task.loss(task.model, batch).item()
    assert math.isfinite(whole)
    assert parts.item() / task.weight(batch) == pytest.approx(whole, rel=1e-5)
