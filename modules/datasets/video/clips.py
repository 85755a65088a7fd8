"""From rows to samples: which buckets take a row, and how it is read. Training and `check` share this."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from ....utils.caption_prefix import prefixed
from ....utils.errors import NotDownloaded, Unfit, Unreadable, Unusable
from ....utils.interfaces.data import Bucket, Dataset, all_buckets, slot_buckets
from ....utils.media.decoder import Decoder
from ....utils.media.types import Crop, MediaFile, MediaInfo
from ....utils.storage.threads import in_background
from .bucketing import longest_filled, nearest_size
from .findings import Finding, Findings
from .masks import blaming, brightness, collate_masked, require_suited
from .pairs import REJECTED, blaming_rejected, collate_paired
from .precut import advising
from .sources import Rows

REMEMBERED_FILES = 65536
REMEMBERED_BYTES = 96 * 2**20  # a small set of small clips is decoded only once
SHORT_CLIP_FRAMES = 32

T = TypeVar("T")
CropMode = Literal["center", "random", "stretch"]
Measure = Callable[[MediaFile, str], MediaInfo]  # given a file and its signature


class Window(NamedTuple):
    """The frames of one sample: `bucket.frames` of them, from number `first` on the file's 1/fps grid."""

    file: MediaFile
    signature: str
    bucket: Bucket
    first: int
    crop: Crop


class Clips(Dataset):
    """A sample is `video` (uint8 `[frames, height, width, 3]`), `caption`, `fps` and perhaps `loss_mask`.

    That of a pair has a second such sample, of the same times, crop and caption, under `rejected`.
    """

    applied_keys: ClassVar[tuple[str, ...]] = ("shorter_frame_lens", "caption_prefix")
    window_stride: int | Literal["auto"] = 1

    def __init__(self, rows: Rows, data: Any, crop: CropMode, flip: bool) -> None:
        self.rows, self.crop, self.flip, self.backend = rows, crop, flip, data.backend
        self.buckets, self.slots = all_buckets(data), list(dict.fromkeys(slot_buckets(data)))
        self._shorter, self._prefix = sorted(set(data.shorter_frame_lens)), data.caption_prefix
        self.sizes = list(dict.fromkeys((bucket.width, bucket.height) for bucket in self.buckets))
        self.decoder = Decoder(data.backend, data.timeout)
        self.findings = Findings(part.listing.path for part in rows.parts)
        self._frames_from_images = max(data.frame_lens) > 1 and any(
            part.listing.is_image.all() for part in rows.parts
        )
        self.has_masks = any(part.listing.masks is not None for part in rows.parts)
        self.has_pairs = all(part.listing.has_pairs for part in rows.parts)
        self._is_reading = False
        self._probed: LRUCache[str, Finding] = LRUCache(REMEMBERED_FILES)
        self._decoded: LRUCache[Window, Tensor | Unreadable] = LRUCache(REMEMBERED_BYTES, _bytes_held)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, row: int) -> str:
        listing, number = self.rows[row]
        return str(listing.file(number))

    def captions(self, row: int) -> list[str]:
        listing, number = self.rows[row]
        own = listing.captions(number) or [""] * bool(self._prefix)
        return [prefixed(self._prefix, caption) for caption in own]

    def captions_of(self, row: int) -> list[str]:
        return self.captions(row)

    def row_fields(self, row: int) -> dict[str, Any]:
        listing, number = self.rows[row]
        rejected = listing.rejected(number)
        fields: dict[str, Any] = {} if rejected is None else {REJECTED: str(rejected.whole())}
        if (excerpt := listing.excerpt(number)) is None:
            return fields
        fields["path"] = str(listing.file(number).whole())
        if excerpt.unit == "frames":
            fields["cut"] = [int(excerpt.start), excerpt.end and int(excerpt.end)]
        elif excerpt.is_timed:
            fields |= {"start": excerpt.start, "end": excerpt.end}
        return fields | ({"crop": list(excerpt.box)} if excerpt.box else {})

    def close(self) -> None:
        self._is_reading = False  # the downloads that have not begun are dropped
        self.decoder.close()

    def lengths(self, slot: Bucket) -> list[int]:
        """The frame counts at which rows train in a slot, from the shortest to its own."""
        return [*(frames for frames in self._shorter if frames < slot.frames), slot.frames]

    def suits(self, is_image: Any, slot: Bucket) -> Any:
        """Clips come from videos. Frames come from any row, or from images if a source is all images."""
        if slot.frames > 1:
            return ~is_image | (1 in self._shorter)
        return is_image | (not self._frames_from_images)

    def size_of(self, row: int, info: MediaInfo) -> tuple[int, int]:
        """The size at which the row trains. The listing's word on its shape comes before the file's."""
        if len(self.sizes) == 1:
            return self.sizes[0]
        listing, number = self.rows[row]
        (listed,) = listing.shapes(np.array([number]))
        shape = listed if min(listed) > 0 else (info.width, info.height)
        return self.sizes[int(nearest_size(np.array([shape]), self.sizes)[0])]

    def buckets_for(self, row: int, info: MediaInfo) -> list[Bucket]:
        """The buckets that train on the row. Raises `Unfit` if there is none."""
        listing, number = self.rows[row]
        (width, height), is_image = self.size_of(row, info), listing.is_image[number]
        info = info._replace(duration=0.0) if is_image else info
        suited = [slot for slot in self.slots if self.suits(is_image, slot)]
        filled = (longest_filled(np.array([info.duration]), self.lengths(s), s.fps).item() for s in suited)
        if fitting := [Bucket(n, s.fps, width, height) for n, s in zip(filled, suited, strict=True) if n]:
            return list(dict.fromkeys(fitting))
        shortest = (slot._replace(frames=self.lengths(slot)[0]) for slot in suited or self.slots)
        raise too_short(info, min(shortest, key=_seconds))

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> dict[str, Any]:
        window, caption = self.draw(row, bucket, rng, self.info)
        mask = self.read_mask(row, window, self.info)
        shared = {"caption": caption, "fps": np.float32(bucket.fps), **mask}
        sample = {"video": self.read(window), **shared}
        if other := self.rejected_window(row, window):
            with blaming_rejected(other.file):
                sample[REJECTED] = {"video": self.read(other), **shared}
        return sample

    def expect_rows(self, rows: Iterable[int]) -> None:
        self._is_reading = True
        for row in rows if self.rows.is_remote else ():
            in_background(partial(self._download, row))

    def _download(self, row: int) -> None:
        """If this fails, `load` meets the same cause and reports it."""
        if self._is_reading:
            listing, number = self.rows[row]
            for file in filter(None, (*listing.files(number), listing.mask(number))):
                file.prepare()

    def collate(self, samples: list[Any]) -> Any:
        collate = partial(collate_masked, super().collate) if self.has_masks else super().collate
        return collate_paired(collate, samples) if self.has_pairs else collate(samples)

    def locate_rejected(self, row: int) -> tuple[MediaFile, str] | None:
        """As `locate`, for the second file of a pair. None unless all rows are pairs."""
        if not self.has_pairs:
            return None
        listing, number = self.rows[row]
        if (file := listing.rejected(number)) is None:
            raise Unreadable("no rejected clip")
        with blaming_rejected(file):
            if file == listing.file(number):
                raise Unreadable("it is the chosen one")
            return file, file.signature()

    def rejected_window(self, row: int, window: Window) -> Window | None:
        found = self.locate_rejected(row)
        return None if found is None else window._replace(file=found[0], signature=found[1])

    def usable_part(self, row: int, info: MediaInfo, probe: Measure) -> MediaInfo:
        """The row's `info`, which for a pair ends where the shorter clip does."""
        if (found := self.locate_rejected(row)) is None:
            return info
        with blaming_rejected(found[0]):
            return info._replace(duration=min(info.duration, probe(*found).duration))

    def find_mask(self, row: int, info: MediaInfo, probe: Measure) -> tuple[MediaFile, str, MediaInfo] | None:
        """The row's mask, its signature and what it holds. Raises `Unreadable` unless it suits the row.

        A mask covers the whole file, and a row that is a part of its file gets that part of the mask.
        """
        listing, number = self.rows[row]
        if (mask := listing.mask(number)) is None:
            return None
        file = listing.file(number)
        if file.excerpt is not None:
            info = probe(file.whole(), file.whole().signature())
        with blaming(mask):
            if mask == file.whole():
                raise Unreadable("it is the sample itself")
            own = probe(mask, signature := mask.signature())
            require_suited(own, info)
            if file.excerpt is not None:
                mask = mask._replace(excerpt=file.excerpt.carried(info, own))
                own = probe(mask, signature := mask.signature())
        return mask, signature, own

    def read_mask(self, row: int, window: Window, probe: Measure) -> dict[str, Tensor]:
        """Nothing, or `loss_mask`: uint8 `[frames or 1, height, width]`, with the window's times and crop."""
        if not self.has_masks:
            return {}
        if (found := self.find_mask(row, probe(window.file, window.signature), self.info)) is None:
            return {}
        (mask, signature, info), bucket = found, window.bucket
        last = info.windows(1, bucket.fps) - 1  # a video may end a moment before its clip
        first = min(window.first, last)
        there = bucket._replace(frames=min(bucket.frames, last - first + 1))
        with blaming(mask):
            frames = brightness(self.read(Window(mask, signature, there, first, window.crop)))
        held = torch.arange(bucket.frames if info.duration else 1).clamp(max=len(frames) - 1)
        return {"loss_mask": frames[held]}

    def locate(self, row: int) -> tuple[MediaFile, str]:
        """The row's file and its signature. This does not open it."""
        listing, number = self.rows[row]
        if fault := listing.fault(number):
            raise fault
        file = listing.file(number)
        try:
            signature = file.signature()
        except Unreadable as error:
            if listing.partial and error.kind == "missing":
                raise NotDownloaded(error.kind, error.detail) from None
            raise
        if not (self._prefix or listing.captions(number)):
            raise Unreadable("no caption")
        return file, signature

    def info(self, file: MediaFile, signature: str) -> MediaInfo:
        with advising():
            return _remembered(
                self._probed, signature, lambda: self.findings.get(signature) or self.decoder.probe(file)
            )

    def draw(self, row: int, bucket: Bucket, rng: np.random.Generator, probe: Measure) -> tuple[Window, str]:
        """Choose the time window, the crop, the flip and the caption."""
        file, signature = self.locate(row)
        info = self.usable_part(row, probe(file, signature), probe)
        if not (starts := self.starts(bucket, info)):
            raise too_short(info, bucket)
        when, x, y, mirror, which = rng.random(5).tolist()
        crop = Crop(x=x, y=y) if self.crop == "random" else self.fixed_crops()[0]
        crop, captions = replace(crop, flip=self.flip and mirror < 0.5), self.captions(row)
        first, caption = starts[int(when * len(starts))], captions[int(which * len(captions))]
        return Window(file, signature, bucket, first, crop), caption

    def starts(self, bucket: Bucket, info: MediaInfo) -> range:
        """The frames of the file's 1/fps grid at which a window may start."""
        stride = max(1, round(bucket.fps)) if self.window_stride == "auto" else self.window_stride
        return range(0, info.windows(bucket.frames, bucket.fps), stride)

    def fixed_crops(self) -> list[Crop]:
        """Every way in which a clip is framed, unless the crop is random."""
        mode: Literal["cover", "stretch"] = "stretch" if self.crop == "stretch" else "cover"
        return [Crop(mode, flip=flip) for flip in (False, True)[: 1 + self.flip]]

    def read(self, window: Window) -> Tensor:
        """`decode`, remembered. The caller must not change the result, nor send it to another process."""
        if whole := self._whole_clip(window):
            with suppress(Unusable):  # the damage may lie outside the window, whose own decoding tells
                frames = _remembered(self._decoded, whole, lambda: self.decode(whole))
                return frames[window.first : window.first + window.bucket.frames]
        return _remembered(self._decoded, window, lambda: self.decode(window))

    def _whole_clip(self, window: Window) -> Window | None:
        """All frames of a short clip, if the set is so small that they stay for its other windows."""
        bucket = window.bucket
        count = self.info(window.file, window.signature).windows(1, bucket.fps)
        set_bytes = len(self) * len(self.fixed_crops()) * count * bucket.width * bucket.height * 3
        is_short = window.first + bucket.frames <= count <= SHORT_CLIP_FRAMES
        if not is_short or self.crop == "random" or set_bytes > REMEMBERED_BYTES:
            return None
        return window._replace(bucket=bucket._replace(frames=count), first=0)

    def decode(self, window: Window) -> Tensor:
        file, _, (frames, fps, width, height), first, crop = window
        return torch.from_numpy(self.decoder.read(file, frames, fps, first / fps, (width, height), crop))


def too_short(info: MediaInfo, bucket: Bucket) -> Unfit:
    length = f"it lasts {round(info.duration, 3):g} s" if info.duration else "it is one image"
    needed = round(_seconds(bucket), 3)
    return Unfit(
        "too short", f"{length}, and {bucket.frames} frames at {bucket.fps:g} fps need more than {needed:g} s"
    )


def _seconds(bucket: Bucket) -> float:
    return (bucket.frames - 1) / bucket.fps


def _bytes_held(found: Tensor | Unreadable) -> int:
    return 1024 + (found.nbytes if isinstance(found, Tensor) else 0)


def _remembered(memory: LRUCache[Any, T | Unreadable], key: object, find: Callable[[], T | Unreadable]) -> T:
    """What `find` gives or raises. An error of the file system may pass, so it is not remembered."""
    if (found := memory.get(key)) is None:
        try:
            found = find()
        except Unreadable as error:
            if error.kind == "cannot open":
                raise
            found = Unreadable(error.kind, error.detail)  # without its traceback
        if memory.getsizeof(found) <= memory.maxsize:
            memory[key] = found
    if isinstance(found, Unreadable):
        raise Unreadable(found.kind, found.detail)
    return found
