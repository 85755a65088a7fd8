"""The sample set: a made-up language with vowel harmony, a prefix, doubling and a consonant change."""

import logging
import random
from pathlib import Path

from ....utils.files import replacing

log = logging.getLogger(__name__)

CONSONANTS, BACK, FRONT = "dhklmnprstv", "aou", "äöy"
SIZES = {"train": 3000, "dev": 300, "test": 300}
SUFFIXES = {"N;SG": "", "N;PL": "lar", "N;SG;LOC": "ssa", "N;PL;LOC": "larda", "V;PRS": "n", "V;PST": "tu"}
TAGS = (*SUFFIXES, "V;PRS;NEG", "V;PST;NEG", "V;ITER")


def write_sample_language(folder: Path) -> Path:
    """Write the set into `folder`, unless it is there. No lemma is in two splits."""
    if not folder.exists():
        log.info("There is no data.path, so a made-up language is written to %s", folder)
        rng, lemmas = random.Random(0), dict[str, None]()
        while len(lemmas) < sum(SIZES.values()):
            vowels = rng.choice((BACK, FRONT))
            syllables = (rng.choice(CONSONANTS) + rng.choice(vowels) for _ in range(rng.randint(2, 4)))
            lemmas["".join(syllables)] = None
        lines = [f"{lemma}\t{inflect(lemma, tags := rng.choice(TAGS))}\t{tags}\n" for lemma in lemmas]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder) as temporary:
            temporary.mkdir()
            for split, size in SIZES.items():
                (temporary / f"{split}.tsv").write_text("".join(lines[:size]), encoding="utf-8")
                del lines[:size]
    return folder


def inflect(lemma: str, tags: str) -> str:
    harmony = str.maketrans(BACK, FRONT) if lemma[-1] in FRONT else {}
    if tags == "V;ITER":
        return lemma[:2] + lemma
    if tags.endswith(";NEG"):
        return f"{'ma'.translate(harmony)} {inflect(lemma, tags.removesuffix(';NEG'))}"
    if tags.endswith("LOC"):
        lemma = lemma[:-2] + {"p": "v", "t": "d", "k": "h"}.get(lemma[-2], lemma[-2]) + lemma[-1]
    return lemma + SUFFIXES[tags].translate(harmony)
