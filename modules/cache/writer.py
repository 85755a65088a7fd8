"""The rank's side of a cached data set: it encodes what the cache lacks, and writes it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...utils.devices import to_device
from ...utils.interfaces.components import Opening, TextEmbedding
from ...utils.interfaces.data import ClipBatch
from ..pixels import pad_to_multiple
from .encodings import Encodings
from .layouts import ByFrame, Place
from .outbox import Outbox

FILL_CHUNKS = 4  # `store` gathers this many chunks of frames, so that padding wastes little


@dataclass
class ClipWriter:
    """Every value is computed at one fixed shape: frames a chunk at a time, and windows and texts alone.

    Kernels round differently at other shapes, and a run must not depend on which batch filled an entry.
    """

    cache: Encodings
    encode_clips: Callable[[Tensor], Tensor]
    chunk_size: int
    device: torch.device
    embed: Callable[[Sequence[str]], TextEmbedding] | None = None  # where texts are kept too
    encode_opening: Callable[[Tensor, int], Opening] | None = None  # and first frames

    def __post_init__(self) -> None:
        self._outbox = Outbox(self.device)

    @torch.no_grad()
    def store(self, items: Iterable[Mapping[str, Any]]) -> None:
        """Cache what the data set's `examine` and `missing` give, and all that is still on its way."""
        waiting: dict[torch.Size, list[tuple[Place, Tensor]]] = {}

        def flush(shape: torch.Size) -> None:
            self._encode(*zip(*waiting.pop(shape), strict=True))
            self._outbox.deliver(wait=True)

        for item in items:
            self.cache.write_facts(item.get("facts"))
            for caption in item.get("captions", ()):
                self.text(caption)
            if "opening" in item:
                self._opening(*item["opening"])
            if "clip" in item:
                place, clip = item["clip"]
                # A tensor from a worker holds a file descriptor, and its copy does not.
                waiting.setdefault(shape := clip.shape[1:], []).append((place, clip.clone()))
                if sum(len(frames) for _, frames in waiting[shape]) >= FILL_CHUNKS * self.chunk_size:
                    flush(shape)
        for shape in list(waiting):
            flush(shape)
        self._outbox.deliver(wait=True)

    @torch.no_grad()
    def store_texts(self, texts: Iterable[str]) -> None:
        for text in texts:
            if not self.cache.has_text(text):
                self.text(text)
                self._outbox.deliver(wait=True)

    def clips(self, batch: ClipBatch) -> Tensor:
        """The posteriors of all of a batch's samples."""
        entries = batch["cached"]
        self._outbox.deliver()
        if self.cache.obstacle:
            return self.encode_clips(batch["video"])
        for entry in entries:
            self.cache.write_facts(entry.new_facts)
        found = to_device(batch["encoded"], self.device) if "encoded" in batch else None
        if found is not None and len(found) == len(entries):
            return found.contiguous()
        lacking, clips = [entry for entry in entries if not entry.has_clip], list(batch["video"])
        if len(clips) > len(lacking):  # the task wants every sample's frames
            clips = [clip for clip, entry in zip(clips, entries, strict=True) if not entry.has_clip]
        kept, made = (
            iter(() if found is None else found),
            iter(self._encode([e.place for e in lacking], clips)),
        )
        return torch.stack([next(kept if entry.has_clip else made) for entry in entries]).contiguous()

    def openings(self, batch: ClipBatch) -> Opening:
        """Those of all of its samples."""
        found = [
            item if isinstance(item, Opening) else self._opening(entry.place, torch.from_numpy(item))
            for entry, item in zip(batch["cached"], batch["opening"], strict=True)
        ]
        fields = (each for each in zip(*found, strict=True) if each[0] is not None)
        return Opening(*(torch.cat([to_device(t, self.device) for t in each]) for each in fields))

    def _opening(self, place: Place, picture: Tensor) -> Opening:
        assert self.encode_opening is not None and place.opening is not None
        opening = self.encode_opening(picture[None], place.frames)
        self._outbox.send(opening, partial(self.cache.write_opening, place.opening))
        return opening

    def texts(self, batch: ClipBatch) -> TextEmbedding:
        """The embeddings of all of its captions."""
        entries = batch["cached"]
        found = batch["text"].to(self.device) if "text" in batch else None
        if found is not None and len(found.tokens) == len(entries):
            return found
        rows = iter(range(len(entries)))
        texts = [
            found.row(next(rows)) if found and entry.has_text else self.text(caption)
            for entry, caption in zip(entries, batch["caption"], strict=True)
        ]
        return TextEmbedding.join(texts)

    def text(self, text: str) -> TextEmbedding:
        """A batch of one."""
        assert self.embed is not None
        self._outbox.deliver()
        if (embedded := self.cache.read_text(text)) is None:
            self._outbox.send(embedded := self.embed([text]), partial(self.cache.write_text, text))
        return embedded.to(self.device)

    def _encode(self, places: Sequence[Place], clips: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each uint8 `[frames, height, width, 3]` to its posterior, which is also sent to its place."""
        if isinstance(self.cache.layout, ByFrame):
            posteriors = self._encode_in_chunks(clips)
        else:
            posteriors = [self.encode_clips(clip[None])[0] for clip in clips]
        for place, encoded in zip(places, posteriors, strict=True):
            self._outbox.send(encoded, partial(self.cache.write_clip, place))
        return posteriors

    def _encode_in_chunks(self, clips: Sequence[Tensor]) -> Sequence[Tensor]:
        frames = torch.cat(list(clips))[:, None]
        chunks = pad_to_multiple(frames, self.chunk_size).split(self.chunk_size)
        encoded = torch.cat([self.encode_clips(chunk) for chunk in chunks])[: len(frames), :, 0]
        return encoded.transpose(0, 1).split_with_sizes([len(clip) for clip in clips], dim=1)
