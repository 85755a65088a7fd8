"""Sets whose files are the clips already, and whose spans say where each was cut from its source."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np

from ....utils.errors import Unreadable
from ....utils.media.decoder import Decoder
from ....utils.media.types import Excerpt, MediaInfo
from ..listing import Listing

TRIED_ROWS = 1000  # since most files of a scraped set may be missing
JUDGED_FILES = 5
SLACK = 0.1  # seconds by which a listing's end may pass its file's, from rounding alone


def is_cut_already(listing: Listing) -> bool:
    """Whether each file has one span, and a few files show that it is their length and does not fit them."""
    if not {"start", "end"} <= listing.extras.keys() or listing.count_files() < len(listing):
        return False
    start, end = (np.asarray(listing.extras[key].fill_null(0)) for key in ("start", "end"))
    telling = np.flatnonzero((start > 0) & (end > start) & ~listing.is_image)
    seen = Counter[str]()
    with Decoder() as decoder:
        for row in np.random.default_rng(0).choice(telling, min(len(telling), TRIED_ROWS), False).tolist():
            file = listing.file(row)
            try:
                file.signature()  # a missing file starts no decoder
                info = decoder.probe(file.whole())
            except Unreadable:  # training names the row
                continue
            if file.excerpt is not None and info.duration:
                seen[_relation(file.excerpt, info)] += 1
            if seen["inside"] or seen.total() == JUDGED_FILES:
                break
    return not seen["inside"] and seen["as long"] > seen["outside"]


def _relation(span: Excerpt, whole: MediaInfo) -> Literal["inside", "as long", "outside"]:
    rate = whole.fps if span.unit == "frames" else 1.0
    start, end = span.start / rate, (span.end or 0) / rate
    if (overrun := end - whole.duration) <= SLACK:
        return "inside"
    # A cut without re-encoding moves to a key frame, so the lengths differ a little.
    is_as_long = abs(end - start - whole.duration) <= min(overrun / 2, max(2.0, 0.25 * (end - start)))
    return "as long" if is_as_long else "outside"


@contextmanager
def advising() -> Iterator[None]:
    """Add the way out to the refusal of a span or a crop that its file does not hold."""
    try:
        yield
    except Unreadable as error:
        if (advice := _ADVICE.get(error.kind)) is None:
            raise
        raise Unreadable(error.kind, f"{error.detail}. {advice}") from None


_ADVICE = {
    "bad span": "If the files are cut already, give the source 'spans: false'",
    "bad crop": "The source's 'crops' chooses the form, and 'crops: false' ignores them",
}
