"""Runs the frozen autoencoder and embedder, for whatever the cache did not supply."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.interfaces.components import TextEmbedding
from ..cache.encodings import Encodings
from ..pixels import pad_to_multiple, to_pixels

IDLE_BATCHES = 32  # an encoder that the cache has spared for this long leaves the device
DEFAULT_CHUNK = 16
FILL_CHUNKS = 4  # `store` gathers this many chunks of frames, so that padding wastes little


class Resident:
    """A frozen encoder that is on the device only while it is needed."""

    def __init__(self, encoder: Any, device: torch.device) -> None:
        self.encoder, self._device = encoder, device
        self._idle: int | None = None  # batches since its last use; None while it is off the device

    def fetch(self) -> Any:
        if self._idle is None and isinstance(self.encoder, nn.Module):
            self.encoder.to(self._device)
        self._idle = 0
        return self.encoder

    def rest(self) -> None:
        """Count one batch."""
        if self._idle is not None:
            self._idle += 1
            if self._idle > IDLE_BATCHES:
                self.park()

    def park(self) -> None:
        if self._idle is not None and isinstance(self.encoder, nn.Module):
            self.encoder.to("cpu")
        self._idle = None


class Encoders:
    """Both encoders of a task.

    With a cache, every value is computed at one fixed shape. Kernels round differently at other
    shapes, and a run must not depend on which batch happened to fill an entry.
    """

    def __init__(self, auto_encoder: Any, embedder: Any, null_text: str, device: torch.device) -> None:
        self.auto_encoder, self.embedder = Resident(auto_encoder, device), Resident(embedder, device)
        self.cache: Encodings | None = None
        self._null_text, self._device = null_text, device
        self._chunk_size: int = getattr(auto_encoder, "chunk_size", DEFAULT_CHUNK)

    @torch.no_grad()
    def encode(self, batch: Mapping[str, Any]) -> tuple[Tensor, TextEmbedding]:
        """The posterior's parameters and the text embeddings of a batch, on the device."""
        if "cached" not in batch:
            return self.encode_clips(batch["video"]), self.embed(batch["caption"])
        assert self.cache is not None
        self.auto_encoder.rest()
        self.embedder.rest()
        return self._complete_clips(batch, self.cache), self._complete_texts(batch, self.cache)

    @torch.no_grad()
    def store(self, items: Iterable[Mapping[str, Any]]) -> None:
        """Cache what `CachedMedia.examine` and `CachedMedia.missing` give."""
        cache = self.cache
        assert cache is not None
        waiting: dict[torch.Size, list[tuple[str, int, Tensor]]] = {}

        def flush(shape: torch.Size) -> None:
            keys, firsts, clips = zip(*waiting.pop(shape), strict=True)
            for key, first, encoded in zip(keys, firsts, self._encode_in_chunks(clips), strict=True):
                cache.write_clip(key, first, encoded)

        for item in items:
            if "facts" in item:
                cache.write_facts(item["facts"])
            for caption in item.get("captions", ()):
                self._embed_into(cache, caption)
            if "clip" in item:
                key, first, clip = item["clip"]
                # A tensor from a worker holds a file descriptor, and its copy does not.
                waiting.setdefault(shape := clip.shape[1:], []).append((key, first, clip.clone()))
                if sum(len(frames) for *_, frames in waiting[shape]) >= FILL_CHUNKS * self._chunk_size:
                    flush(shape)
        for shape in list(waiting):
            flush(shape)

    def encode_clips(self, frames: Tensor) -> Tensor:
        encoded: Tensor = self.auto_encoder.fetch().encode(to_pixels(frames.to(self._device)))
        return encoded.contiguous()  # as from the cache: later kernels and noise depend on the layout

    def embed(self, texts: Sequence[str]) -> TextEmbedding:
        result = self.embedder.fetch()(list(texts))
        return _on(
            TextEmbedding(result) if isinstance(result, Tensor) else TextEmbedding(*result), self._device
        )

    @cached_property
    def null_text(self) -> TextEmbedding:
        """What a dropped caption becomes."""
        with torch.no_grad():
            return (
                self._embed_into(self.cache, self._null_text) if self.cache else self.embed([self._null_text])
            )

    def park(self) -> None:
        """With a cache, leave the device to the training."""
        if self.cache is not None:
            self.auto_encoder.park()
            self.embedder.park()

    def _complete_clips(self, batch: Mapping[str, Any], cache: Encodings) -> Tensor:
        entries = batch["cached"]
        if cache.obstacle:
            return self.encode_clips(batch["video"])
        for entry in entries:
            if entry.new_facts:
                cache.write_facts(entry.new_facts)
        if "video" not in batch:
            whole: Tensor = batch["encoded"].to(self._device).contiguous()
            return whole
        found = iter(batch["encoded"].to(self._device) if "encoded" in batch else ())
        made = iter(self._encode_in_chunks(batch["video"].unbind()))
        encoded = [next(found if entry.has_clip else made) for entry in entries]
        for entry, clip in zip(entries, encoded, strict=True):
            if not entry.has_clip:
                cache.write_clip(entry.clip_key, entry.first_frame, clip)
        return torch.stack(encoded).contiguous()

    def _encode_in_chunks(self, clips: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each uint8 `[frames, height, width, 3]` to its posterior, `[channels, frames, height, width]`."""
        frames = torch.cat(list(clips))[:, None]
        chunks = pad_to_multiple(frames, self._chunk_size).split(self._chunk_size)
        encoded = torch.cat([self.encode_clips(chunk) for chunk in chunks])[: len(frames), :, 0]
        return encoded.transpose(0, 1).split_with_sizes([len(clip) for clip in clips], dim=1)

    def _complete_texts(self, batch: Mapping[str, Any], cache: Encodings) -> TextEmbedding:
        entries = batch["cached"]
        found = _on(batch["text"], self._device) if "text" in batch else None
        if found is not None and len(found.tokens) == len(entries):
            return found
        rows = iter(range(len(entries)))
        texts = [
            found.row(next(rows)) if found and entry.has_text else self._embed_into(cache, caption)
            for entry, caption in zip(entries, batch["caption"], strict=True)
        ]
        return TextEmbedding.join(texts)

    def _embed_into(self, cache: Encodings, text: str) -> TextEmbedding:
        if (found := cache.read_text(text)) is not None:
            return _on(found, self._device)
        embedded = self.embed([text])
        cache.write_text(text, embedded)
        return embedded


def _on(text: TextEmbedding, device: torch.device) -> TextEmbedding:
    mask = None if text.mask is None else text.mask.to(device, non_blocking=True)
    return TextEmbedding(text.tokens.to(device, non_blocking=True), mask)
