"""Does a captioner look at the picture? Scores its test captions, and the same captions shuffled.

    python benchmarks/captioning.py RUN FLICKR8K

A model that ignores the picture scores the same both ways.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean

import cineloom
from cineloom.modules.datasets.listing import read_listing
from cineloom.modules.metrics.captions import bleu4

SHUFFLES = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path, help="a listing or folder; its test split, if it declares one")
    parser.add_argument("--show", type=int, default=8, help="captions to print")
    options = parser.parse_args()

    listing = read_listing(options.data, split="test")
    references = {listing.file(row).path: listing.captions(row) for row in range(len(listing))}
    captions = [[caption] for caption in cineloom.load(options.run).predict(references)]
    hypotheses = dict(zip(references, captions, strict=True))
    for path in list(references)[: options.show]:
        print(f"{Path(path).name}\n  model:     {hypotheses[path][0]}\n  reference: {references[path][0]}")

    rng = random.Random(0)
    shuffles = (
        dict(zip(references, rng.sample(captions, len(captions)), strict=True)) for _ in range(SHUFFLES)
    )
    scores = {
        "cider": cineloom.cider(references, hypotheses),
        "shuffled_cider": fmean(cineloom.cider(references, shuffled) for shuffled in shuffles),
        "bleu4": bleu4(references, hypotheses),
        "distinct_captions": len({caption for (caption,) in captions}),
    }
    print(json.dumps({"pictures": len(references)} | scores))


if __name__ == "__main__":
    main()
