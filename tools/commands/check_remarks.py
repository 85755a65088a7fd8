"""What `cineloom check` remarks on usable rows: they train, but perhaps not as the user means them to."""

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch

from ...modules.datasets.listing.files import split_suffix
from ...modules.datasets.video.clips import Clips
from ...modules.datasets.video.verdicts import Verdict
from ...utils.caption_window import overlong_captions
from ...utils.config import Config
from ...utils.config.specs import SELECTORS, build, is_rehearsable
from ...utils.errors import RunError, UserError
from ...utils.interfaces.base import declared, implements
from ...utils.interfaces.components import Embedder
from ...utils.media.types import MediaInfo

RATE_TOLERANCE = 2e-4  # a mean rate is measured from rounded timestamps; 23.976 is 1e-3 below 24
CLIPPED_SECONDS = 0.1  # less is rounding

BLACK, FROZEN = "Rows that are black", "Clips that are frozen"
IDENTICAL = "Rows whose pictures are those of an earlier row"
NAMED = "Rows whose caption is only the file's name"
FOR_PREPARE = (BLACK, FROZEN, IDENTICAL, NAMED)


class Remarks:
    """A count and an example of each kind. It holds 12 bytes a row, to find identical ones."""

    def __init__(self, clips: Clips) -> None:
        self._clips = clips
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._rows, self._pictures = array("I"), array("Q")

    def add(self, verdict: Verdict) -> None:
        if verdict.refusal is not None or (looks := verdict.looks) is None:
            return
        self._rows.append(verdict.row)
        self._pictures.append(int(looks.pictures[:16], 16))
        found = dict(self._of_reading(verdict, looks.info))
        if looks.is_black or (looks.is_frozen and looks.info.duration):
            found[BLACK if looks.is_black else FROZEN] = ""
        listing, number = self._clips.rows[verdict.row]
        if _are_only_names(listing.captions(number), listing.name(number)):
            found[NAMED] = ""
        for kind, detail in found.items():
            self._counts[kind] += 1
            if kind not in self._examples:
                self._examples[kind] = self._clips.name(verdict.row) + (detail and f" ({detail})")

    def lines(self, cfg: Config) -> Iterator[str]:
        counts, examples = self._counts.copy(), self._examples.copy()
        pictures = np.asarray(self._pictures)
        is_again = np.ones(len(pictures), bool)
        is_again[np.unique(pictures, return_index=True)[1]] = False
        if is_again.any():
            pair = np.flatnonzero(pictures == pictures[is_again.argmax()])[:2]
            earlier, later = (self._clips.name(self._rows[int(place)]) for place in pair)
            counts[IDENTICAL], examples[IDENTICAL] = int(is_again.sum()), f"{later} (as {earlier})"
        yield from (f"{kind}: {count:,}, such as {examples[kind]}" for kind, count in counts.most_common())
        yield from self._of_window(cfg)
        if any(counts[kind] for kind in FOR_PREPARE):
            yield (
                "`cineloom prepare RAW --out DIR` cuts raw footage into shots, captions them, and drops "
                "what is black, frozen or a duplicate"
            )

    def _of_reading(self, verdict: Verdict, info: MediaInfo) -> Iterator[tuple[str, str]]:
        listing, number = self._clips.rows[verdict.row]
        for frames, fps, width, height in verdict.buckets:
            if frames > 1 and info.fps < fps * (1 - RATE_TOLERANCE):
                kind = "Clips whose frames repeat, since they are slower than data.sample_fps"
                yield kind, f"{round(info.fps, 3):g} fps at {fps:g}"
            if info.width < width or info.height < height:
                yield "Rows that are upscaled", f"{info.width}x{info.height} to {width}x{height}"
        if listing.is_image[number] and info.duration:
            yield "Animated images that are read as their first frame", ""
        span = listing.excerpt(number)
        if span and span.end and info.duration:
            listed = (span.end - span.start) / (info.fps if span.unit == "frames" else 1)
            if listed - info.duration > CLIPPED_SECONDS:
                yield "Spans that end after their file, and are cut short", f"{info.duration:.4g} s are there"

    def _of_window(self, cfg: Config) -> Iterator[str]:
        """The embedder is built on the meta device, so no more than its tokenizer is fetched."""
        if cfg.embedder is None:
            return
        target = SELECTORS["embedder"].registry.target(cfg.embedder)
        if not implements(declared(target, Embedder, "exceeds_window")):
            return
        unmeasured = "Captions are not measured against the embedder's window"
        if not is_rehearsable(target):
            yield f"{unmeasured} until training, since {cfg.embedder.type} is not 'rehearsable'"
            return
        try:
            with torch.device("meta"):
                embedder = build("embedder", cfg.embedder)
            if found := overlong_captions(embedder, self._clips, self._rows):
                yield str(found)
        except (UserError, RunError) as error:  # the data can be checked without the model at hand
            yield f"{unmeasured}: {error}"


def _are_only_names(captions: list[str], name: str) -> bool:
    base = name.rpartition("/")[2]
    names = _letters(base), _letters(split_suffix(base)[0])
    return bool(captions) and all(_letters(caption) in names for caption in captions)


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", text)).casefold()
