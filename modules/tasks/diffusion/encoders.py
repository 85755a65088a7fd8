"""Runs the frozen autoencoder and embedder, for whatever the cache did not supply."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from ....utils.interfaces.components import AutoEncoder, Embedder, TextEmbedding
from ....utils.interfaces.data import ClipBatch
from ...cache.datasets import CachedMedia
from ...cache.encodings import Encodings
from ...cache.resident import Resident
from ...cache.store import FileStore
from ...cache.writer import ClipWriter
from ...datasets.video.media import MediaDataset
from ...pixels import NoAutoEncoder, latent_shape, to_frames, to_pixels


class Encoders:
    """Both encoders of a task. Frames are uint8 `[batch, frames, height, width, 3]`."""

    def __init__(
        self, auto_encoder: AutoEncoder, embedder: Embedder, null_text: str, device: torch.device
    ) -> None:
        self.auto_encoder, self.embedder = Resident(auto_encoder, device), Resident(embedder, device)
        self.writer: ClipWriter | None = None
        self._null_text, self._device = null_text, device

    @torch.no_grad()
    def encode(self, batch: ClipBatch) -> tuple[Tensor, TextEmbedding]:
        """The posterior's parameters and the text embeddings of a batch, on the device."""
        if "cached" not in batch:
            return self.encode_clips(batch["video"]), self.embed(batch["caption"])
        assert self.writer is not None
        self.auto_encoder.rest()
        self.embedder.rest()
        return self.writer.clips(batch), self.writer.texts(batch)

    def encode_clips(self, frames: Tensor) -> Tensor:
        encoded: Tensor = self.auto_encoder.fetch().encode(to_pixels(frames.to(self._device)))
        return encoded.contiguous()  # as from the cache: later kernels and noise depend on the layout

    def latents(self, frames: Tensor) -> Tensor:
        latents: Tensor = self.auto_encoder.encoder.sample_latents(self.encode_clips(frames))
        return latents

    def decode(self, latents: Tensor, as_float: bool = False) -> Tensor:
        return to_frames(self.auto_encoder.fetch().decode(latents), as_float)

    def embed(self, texts: Sequence[str]) -> TextEmbedding:
        result = self.embedder.fetch()(list(texts))
        return TextEmbedding(*([result] if isinstance(result, Tensor) else result)).to(self._device)

    @cached_property
    def null_text(self) -> TextEmbedding:
        """What a dropped caption becomes."""
        with torch.no_grad():
            return self.writer.text(self._null_text) if self.writer else self.embed([self._null_text])

    def park(self) -> None:
        """With a cache, leave the device to the training."""
        if self.writer is not None:
            self.auto_encoder.park()
            self.embedder.park()

    def cached(self, dataset: MediaDataset, store: FileStore, with_frames: bool) -> CachedMedia:
        auto_encoder, obstacle = self.auto_encoder.encoder, None
        if isinstance(auto_encoder, NoAutoEncoder):
            obstacle = "the model trains on pixels"
        elif not auto_encoder.per_frame:
            obstacle = "this autoencoder's latents depend on where a clip starts"
        elif dataset.crop == "random":
            obstacle = "each random crop has other latents"
        cache = Encodings(store, "auto_encoder", obstacle)
        self.writer = ClipWriter(cache, self.encode_clips, auto_encoder.chunk_size, self._device, self.embed)
        latents = math.prod(latent_shape(auto_encoder, dataset.buckets[0]._replace(frames=1)))
        return CachedMedia(dataset, cache, partial(self._entry_bytes, latents), with_frames)

    def _entry_bytes(self, latents: int) -> tuple[int, int]:
        """About the size of one frame's posterior (a mean and a variance per latent), and of one text."""
        value_bytes, text = 2 if torch.is_autocast_enabled(self._device.type) else 4, self.null_text
        return 2 * latents * value_bytes, sum(part.nbytes for part in (text.tokens, *text.extras.values()))
