import torch

from cineloom import EMBEDDER


def embed(*texts, **arguments):
    return EMBEDDER.build({"type": "HashEmbedder"} | arguments)(texts)


def test_a_captions_embedding_does_not_depend_on_its_batch():
    alone, among = embed("a red kite"), embed("something much longer than that", "a red kite")
    assert torch.equal(alone.tokens[0], among.tokens[1]) and torch.equal(alone.mask[0], among.mask[1])


def test_case_punctuation_and_unicode_forms_do_not_matter():
    tokens, _ = embed("A red kite, by the café.", "a red  kite by the cafe\u0301")
    assert torch.equal(tokens[0], tokens[1])


def test_words_and_their_order_matter_in_any_script():
    tokens, mask = embed("left right", "right left", "लाल नीला", "नीला लाल", "红色", "", max_words=3)
    assert mask.sum(dim=1).tolist() == [3, 3, 3, 3, 3, 1]
    assert len(tokens.flatten(1).unique(dim=0)) == 6


def test_words_past_the_limit_are_left_out():
    assert torch.equal(embed("a b c", max_words=2).tokens, embed("a b", max_words=2).tokens)


def test_the_vectors_never_change():
    """Stored models were trained on them, and hold no copy."""
    assert embed("kite", dim=4, max_words=1).tokens.tolist() == [
        [[0.75, -0.75, 0.75, 0.75], [-1.25, -1.25, -1.25, -0.75]]
    ]
