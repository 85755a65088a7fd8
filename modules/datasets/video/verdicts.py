"""Decodes every row in full, and says what training would make of it."""

from collections.abc import Generator
from typing import NamedTuple

from ....utils.errors import Unreadable, Unusable
from ....utils.interfaces.data import Bucket
from ....utils.media.decoder import Decoder
from ....utils.media.types import MediaInfo
from .clips import Clips
from .findings import Finding, in_parallel


class Verdict(NamedTuple):
    row: int
    buckets: list[Bucket]  # those that train on it
    refusal: Unusable | None  # why there are none
    #: The file's signature and what training's own probe finds. That misses damage inside frames.
    probe: tuple[str, Finding] | None

    @property
    def info(self) -> MediaInfo | None:
        """What the file holds, if all of it can be read."""
        found = None if self.probe is None or isinstance(self.refusal, Unreadable) else self.probe[1]
        return found if isinstance(found, MediaInfo) else None


def judge_all(clips: Clips, workers: int, with_masks: bool = True) -> Generator[Verdict]:
    """A verdict for each row, in order."""

    def judge(decoder: Decoder, row: int) -> Verdict:
        probe: tuple[str, Finding] | None = None
        try:
            file, signature = clips.locate(row)
            try:
                info = decoder.probe(file)
            except Unreadable as error:
                return Verdict(row, [], error, None if file.is_replaced(signature) else (signature, error))
            probe = None if file.is_replaced(signature) else (signature, info)
            if info.duration:  # an image's probe has decoded all of it
                decoder.verify(file)
            buckets = clips.buckets_for(row, info)
            if with_masks:
                clips.find_mask(row, info, lambda mask, _: decoder.verify(mask))
            return Verdict(row, buckets, None, probe)
        except Unusable as error:
            return Verdict(row, [], error, probe)

    yield from in_parallel(judge, range(len(clips)), workers, clips.decoder.timeout)
