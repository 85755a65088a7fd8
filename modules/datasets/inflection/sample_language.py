"""The sample set: a made-up language with vowel harmony, a prefix, doubling and a consonant change."""

import random
from pathlib import Path

from ..synthetic.sample_sets import write_once

CONSONANTS, BACK, FRONT = "dhklmnprstv", "aou", "äöy"
SIZES = {"train": 3000, "dev": 300, "test": 300}
SUFFIXES = {"N;SG": "", "N;PL": "lar", "N;SG;LOC": "ssa", "N;PL;LOC": "larda", "V;PRS": "n", "V;PST": "tu"}
TAGS = (*SUFFIXES, "V;PRS;NEG", "V;PST;NEG", "V;ITER")


def write_sample_language(folder: Path) -> Path:
    """Write the set into `folder`, unless it is there. No lemma is in two splits."""
    return write_once(folder, "a made-up language", _fill)


def _fill(folder: Path) -> None:
    rng, lemmas = random.Random(0), dict[str, None]()
    while len(lemmas) < sum(SIZES.values()):
        vowels = rng.choice((BACK, FRONT))
        syllables = (rng.choice(CONSONANTS) + rng.choice(vowels) for _ in range(rng.randint(2, 4)))
        lemmas["".join(syllables)] = None
    lines = [f"{lemma}\t{inflect(lemma, tags := rng.choice(TAGS))}\t{tags}\n" for lemma in lemmas]
    for split, size in SIZES.items():
        (folder / f"{split}.tsv").write_text("".join(lines[:size]), encoding="utf-8")
        del lines[:size]


def inflect(lemma: str, tags: str) -> str:
    harmony = str.maketrans(BACK, FRONT) if lemma[-1] in FRONT else {}
    if tags == "V;ITER":
        return lemma[:2] + lemma
    if tags.endswith(";NEG"):
        return f"{'ma'.translate(harmony)} {inflect(lemma, tags.removesuffix(';NEG'))}"
    if tags.endswith("LOC"):
        lemma = lemma[:-2] + {"p": "v", "t": "d", "k": "h"}.get(lemma[-2], lemma[-2]) + lemma[-1]
    return lemma + SUFFIXES[tags].translate(harmony)
