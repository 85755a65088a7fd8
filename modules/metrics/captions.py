"""CIDEr and BLEU-4, with the conventions of the COCO captioning evaluation."""

import logging
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, geometric_mean
from typing import TypeVar

import regex

from ...utils.errors import UserError

log = logging.getLogger(__name__)

Id = TypeVar("Id", bound=Hashable)
Gram = tuple[str, ...]
Words = list[str]

ORDERS = (1, 2, 3, 4)
SIGMA = 6.0  # of CIDEr-D's length penalty
TOKENISED_SHARE = 0.99  # references count as tokenised if tokenising leaves this many as they are

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"(?:(?!{_UNSPACED})[\p{{L}}\p{{M}}\p{{N}}])"
_CLITIC = rf"(?:n't|'(?:s|re|ve|ll|d|m))(?!{_LETTER})"
_PART = rf"(?:(?!{_CLITIC}){_LETTER})+"
_SHORT = r"(?:(?:\p{L}\.){2,}|(?:mrs?|ms|dr|prof|jr|sr|st|mt|rd|ave|blvd|inc|ltd|corp|co|etc|vs)\.)"
_TOKEN = regex.compile(
    rf"{_SHORT}|{_CLITIC}|{_PART}(?:(?:(?!{_CLITIC})[-/&']|(?<=\d)[.,:](?=\d)){_PART})*|{_UNSPACED}|[\p{{S}}&%#@/]"
)


def tokenise(text: str) -> Words:
    """Lower-case words without punctuation, split as in the Penn Treebank: "dr. no 's dog is n't"."""
    return _TOKEN.findall(text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").replace("`", " "))


def cider(references: Mapping[Id, Sequence[str]], hypotheses: Mapping[Id, Sequence[str]]) -> float:
    """CIDEr-D (Vedantam et al. 2015). Each id has its references, and a list of one hypothesis.

    Texts may be raw or tokenised. N-grams are weighted by their rarity among these references, so a score
    depends on the whole set.
    """
    pairs = _tokenised(references, hypotheses)
    if len(pairs) == 1:
        log.warning("CIDEr is always 0 for a single picture, since it weighs words by their rarity")
    pictures_with = Counter(
        gram
        for texts, _ in pairs
        for gram in {g for words in texts for n in ORDERS for g in _grams(words, n)}
    )

    def weights(words: Words, order: int) -> dict[Gram, float]:
        counts = _grams(words, order).items()
        return {gram: count * math.log(len(pairs) / max(1, pictures_with[gram])) for gram, count in counts}

    def similarity(hypothesis: Words, reference: Words, order: int) -> float:
        ours, theirs = weights(hypothesis, order), weights(reference, order)
        shared = sum(
            min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs
        )
        penalty = math.exp(-((len(hypothesis) - len(reference)) ** 2) / (2 * SIGMA**2))
        return shared and penalty * shared / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))

    return 10 * fmean(
        fmean(similarity(hypothesis, words, order) for words in texts for order in ORDERS)
        for texts, hypothesis in pairs
    )


def bleu4(references: Mapping[Id, Sequence[str]], hypotheses: Mapping[Id, Sequence[str]]) -> float:
    """Corpus BLEU-4 (Papineni et al. 2002), from 0 to 1, with the closest reference lengths."""
    pairs, precisions = _tokenised(references, hypotheses), []
    for order in ORDERS:
        matched = total = 0
        for texts, hypothesis in pairs:
            allowed: Counter[Gram] = Counter()
            for words in texts:
                allowed |= _grams(words, order)
            matched += (_grams(hypothesis, order) & allowed).total()
            total += _grams(hypothesis, order).total()
        if not matched:
            return 0.0
        precisions.append(matched / total)
    length = sum(len(hypothesis) for _, hypothesis in pairs)
    wanted = sum(
        min((abs(len(w) - len(hypothesis)), len(w)) for w in texts)[1] for texts, hypothesis in pairs
    )
    return math.exp(min(0, 1 - wanted / length)) * geometric_mean(precisions)


def _grams(words: Words, order: int) -> Counter[Gram]:
    return Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))


def _tokenised(
    references: Mapping[Id, Sequence[str]], hypotheses: Mapping[Id, Sequence[str]]
) -> list[tuple[list[Words], Words]]:
    if not references and not hypotheses:
        raise UserError("there are no captions to score")
    for key in [*references, *hypotheses]:
        for name, texts in {"references": references.get(key), "hypotheses": hypotheses.get(key)}.items():
            if not texts:
                raise UserError(f"{name}: there are none for the id {key!r}")
            if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
                raise UserError(f"{name}: the id {key!r} should have a list of texts")
        if len(hypotheses[key]) > 1:
            raise UserError(f"hypotheses: the id {key!r} has {len(hypotheses[key])}, and should have one")
    # References that were tokenised elsewhere keep that tokeniser's rare other choices, so scores compare.
    unchanged = fmean(tokenise(text) == text.split() for texts in references.values() for text in texts)
    split = str.split if unchanged >= TOKENISED_SHARE else tokenise
    return [
        ([split(text) for text in texts], tokenise(hypotheses[key][0])) for key, texts in references.items()
    ]
