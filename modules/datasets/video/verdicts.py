"""Decodes every row in full, and says what training would make of it."""

from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ....utils.errors import Unreadable, Unusable
from ....utils.interfaces.data import Bucket
from ....utils.media.decoder import Decoder
from ....utils.media.looks import Looks, inspect
from ....utils.media.types import Excerpt, MediaFile, MediaInfo
from .clips import Clips
from .findings import Finding, in_parallel
from .masks import blaming
from .pairs import blaming_rejected
from .precut import advising


class Verdict(NamedTuple):
    row: int
    buckets: list[Bucket]  # those that train on it
    refusal: Unusable | None  # why there are none
    #: The file's signature and what training's own probe finds. That misses damage inside frames.
    probe: tuple[str, Finding] | None
    looks: Looks | None = None
    seconds: tuple[float, float] | None = None  # the start and the end of a span that is listed in frames

    @property
    def info(self) -> MediaInfo | None:
        """What the file holds, if all of it can be read."""
        found = None if self.probe is None or isinstance(self.refusal, Unreadable) else self.probe[1]
        return found if isinstance(found, MediaInfo) else None


def judge_all(clips: Clips, workers: int, with_masks: bool = True) -> Generator[Verdict]:
    """A verdict for each row, in order."""
    judge = partial(_judge, clips, with_masks)
    yield from in_parallel(judge, range(len(clips)), workers, clips.decoder.timeout)


def _judge(clips: Clips, with_masks: bool, decoder: Decoder, row: int) -> Verdict:
    verdict = Verdict(row, [], None, None)
    try:
        file, signature = clips.locate(row)
        found, looks = _probe(decoder, file)
        verdict = verdict._replace(probe=None if file.is_replaced(signature) else (signature, found))
        if isinstance(found, Unreadable):
            with advising():
                raise found
        verdict = verdict._replace(seconds=_in_seconds(decoder, file, found))
        verdict = verdict._replace(looks=looks or decoder.call(inspect, file))
        if rejected := clips.locate_rejected(row):
            with blaming_rejected(rejected[0]):
                decoder.verify(rejected[0])
        buckets = clips.buckets_for(row, clips.usable_part(row, found, lambda part, _: decoder.probe(part)))
        if with_masks and (mask := clips.find_mask(row, found, lambda part, _: decoder.probe(part))):
            with blaming(mask[0]):
                if mask[2].duration:  # an image's probe has decoded all of it
                    decoder.verify(mask[0])
        return verdict._replace(buckets=buckets)
    except Unusable as error:
        return verdict._replace(refusal=error)


def _probe(decoder: Decoder, file: MediaFile) -> tuple[Finding, Looks | None]:
    """An image is decoded whole by its probe, so that one decode gives its looks too."""
    try:
        if file.is_image:
            with suppress(Unreadable):  # if it is a clip after all, a probe may pass where this does not
                return (looks := decoder.call(inspect, file)).info, looks
        return decoder.probe(file), None
    except Unreadable as error:
        return error, None


def _in_seconds(decoder: Decoder, file: MediaFile, info: MediaInfo) -> tuple[float, float] | None:
    if file.excerpt is None or file.excerpt.unit != "frames" or not info.duration:
        return None
    before = file._replace(excerpt=Excerpt(0, file.excerpt.start, unit="frames"))
    start = decoder.probe(before).duration if file.excerpt.start else 0.0
    return round(start, 6), round(start + info.duration, 6)
