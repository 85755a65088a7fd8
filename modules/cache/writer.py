"""The rank's side of a cached data set: it encodes what the cache lacks, and writes it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...utils.interfaces.components import TextEmbedding
from ...utils.interfaces.data import ClipBatch
from ..pixels import pad_to_multiple
from .encodings import Encodings

FILL_CHUNKS = 4  # `store` gathers this many chunks of frames, so that padding wastes little


@dataclass
class ClipWriter:
    """Every value is computed at one fixed shape.

    Kernels round differently at other shapes, and a run must not depend on which batch filled an entry.
    """

    cache: Encodings
    encode_clips: Callable[[Tensor], Tensor]
    chunk_size: int
    device: torch.device
    embed: Callable[[Sequence[str]], TextEmbedding] | None = None  # where texts are kept too

    @torch.no_grad()
    def store(self, items: Iterable[Mapping[str, Any]]) -> None:
        """Cache what the data set's `examine` and `missing` give."""
        waiting: dict[torch.Size, list[tuple[str, int, Tensor]]] = {}

        def flush(shape: torch.Size) -> None:
            keys, firsts, clips = zip(*waiting.pop(shape), strict=True)
            for key, first, encoded in zip(keys, firsts, self._encode_in_chunks(clips), strict=True):
                self.cache.write_clip(key, first, encoded)

        for item in items:
            self.cache.write_facts(item.get("facts"))
            for caption in item.get("captions", ()):
                self.text(caption)
            if "clip" in item:
                key, first, clip = item["clip"]
                # A tensor from a worker holds a file descriptor, and its copy does not.
                waiting.setdefault(shape := clip.shape[1:], []).append((key, first, clip.clone()))
                if sum(len(frames) for *_, frames in waiting[shape]) >= FILL_CHUNKS * self.chunk_size:
                    flush(shape)
        for shape in list(waiting):
            flush(shape)

    @torch.no_grad()
    def store_texts(self, texts: Iterable[str]) -> None:
        for text in texts:
            if not self.cache.has_text(text):
                self.text(text)

    def clips(self, batch: ClipBatch) -> Tensor:
        """The posteriors of all of a batch's samples."""
        entries = batch["cached"]
        if self.cache.obstacle:
            return self.encode_clips(batch["video"])
        for entry in entries:
            self.cache.write_facts(entry.new_facts)
        if "video" not in batch:
            return batch["encoded"].to(self.device).contiguous()
        found = iter(batch["encoded"].to(self.device) if "encoded" in batch else ())
        made = iter(self._encode_in_chunks(batch["video"].unbind()))
        encoded = [next(found if entry.has_clip else made) for entry in entries]
        for entry, clip in zip(entries, encoded, strict=True):
            if not entry.has_clip:
                self.cache.write_clip(entry.clip_key, entry.first_frame, clip)
        return torch.stack(encoded).contiguous()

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
        if (embedded := self.cache.read_text(text)) is None:
            self.cache.write_text(text, embedded := self.embed([text]))
        return embedded.to(self.device)

    def _encode_in_chunks(self, clips: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each uint8 `[frames, height, width, 3]` to its posterior, `[channels, frames, height, width]`."""
        frames = torch.cat(list(clips))[:, None]
        chunks = pad_to_multiple(frames, self.chunk_size).split(self.chunk_size)
        encoded = torch.cat([self.encode_clips(chunk) for chunk in chunks])[: len(frames), :, 0]
        return encoded.transpose(0, 1).split_with_sizes([len(clip) for clip in clips], dim=1)
