import json
import math

import pytest

from cineloom import UserError, cider
from cineloom.modules.metrics.captions import bleu4, tokenise

REFERENCES = {
    1: ["a dog runs on grass", "the brown dog runs"],
    2: ["two cats sleep in bed"],
    3: ["one red car"],
}


def test_cider_agrees_with_the_coco_evaluation(outside_data):
    folder = outside_data / "captions" / "cider"
    references, hypotheses = (json.loads((folder / name).read_text()) for name in ("gts.json", "res.json"))
    assert cider(references, hypotheses) == pytest.approx(0.59979, abs=1e-5)


def test_cider_of_a_case_worked_out_on_paper():
    references = {"x": ["a b c d"], "y": ["e f g h"]}
    # All weights are equal. "e f" shares 2 of 4 words and 1 of 3 pairs, and is 2 words short.
    partial = math.exp(-4 / 72) * (2 / math.sqrt(2 * 4) + 1 / math.sqrt(3)) / 4
    assert cider(references, {"x": ["a b c d"], "y": ["e f"]}) == pytest.approx(10 * (1 + partial) / 2)


def test_every_reference_counts():
    first = {key: texts[:1] for key, texts in REFERENCES.items()}
    hypotheses = first | {1: ["the brown dog runs"]}
    assert cider(REFERENCES, hypotheses) > cider(first, hypotheses)
    assert bleu4(REFERENCES, hypotheses) == pytest.approx(1)


def test_raw_text_scores_like_tokenised_text():
    hypotheses = {1: ["a dog runs"], 2: ["two cats"], 3: [""]}
    raw = [
        {k: [f'"{t.title()}."' for t in texts] for k, texts in d.items()} for d in (REFERENCES, hypotheses)
    ]
    assert cider(*raw) == cider(REFERENCES, hypotheses) > 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("The dog's toy isn't red.", "the dog 's toy is n't red"),
        ("A black-and-white T-shirt, (size 1.5)!", "a black-and-white t-shirt size 1.5"),
        ("Dr. No at five o'clock in the U.S.", "dr. no at five o'clock in the u.s."),
        ("แมวดำ", "แ ม ว ด ำ"),
        ("Éva's किताब 一只猫", "éva 's किताब 一 只 猫"),
    ],
)
def test_tokenising_follows_the_treebank_and_changes_nothing_the_second_time(text, words):
    assert tokenise(text) == tokenise(words) == words.split()


def test_bleu_clips_counts_and_punishes_brevity():
    score = bleu4({0: ["a b c d e f g h"]}, {0: ["a b c d e a"]})
    assert score == pytest.approx(math.exp(1 - 8 / 6) * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25)


@pytest.mark.parametrize(
    ("hypotheses", "cause"),
    [
        ({1: ["a"]}, "none for the id 2"),
        ({1: "a", 2: "b"}, "list of texts"),
        ({1: ["a", "b"], 2: ["c"]}, "has 2"),
    ],
)
def test_a_scorers_error_is_never_a_score_of_zero(hypotheses, cause):
    with pytest.raises(UserError, match=cause):
        cider({1: ["a"], 2: ["b"]}, hypotheses)
