"""Runs the frozen autoencoder and embedder, for whatever the cache did not supply."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ....utils.devices import to_device
from ....utils.errors import UserError
from ....utils.interfaces.components import AutoEncoder, Embedder, Opening, OpeningUse, TextEmbedding
from ....utils.interfaces.data import ClipBatch
from ....utils.resident import Resident
from ...cache.datasets import CachedMedia
from ...cache.encodings import Encodings
from ...cache.layouts import layout_for
from ...cache.padding import estimated_bytes, without_padding
from ...cache.store import FileStore
from ...cache.writer import ClipWriter
from ...datasets.video.media import MediaDataset
from ...pixels import NoAutoEncoder, latent_shape, to_frames, to_pixels

_READY = "ready"  # in a batch that has been encoded, this key takes the place of these
_INPUTS = ("video", "cached", "encoded", "text", "opening")


class _Ready(NamedTuple):
    clips: Tensor
    text: TextEmbedding
    opening: Opening | None


def _ready(batch: Mapping[str, Any]) -> _Ready | None:
    return batch.get(_READY)


class Encoders:
    """Both encoders of a task. Frames are uint8 `[batch, frames, height, width, 3]`."""

    def __init__(
        self,
        auto_encoder: AutoEncoder,
        embedder: Embedder,
        null_text: str,
        device: torch.device,
        opening_use: OpeningUse | None = None,
    ) -> None:
        if opening_use and opening_use.has_features and not auto_encoder.feature_shape:
            raise UserError(
                f"auto_encoder: the model takes a picture's features, and {type(auto_encoder).__name__} "
                "gives none. The recipe finetune chooses the parts that a pipeline needs"
            )
        self._opening_use = opening_use
        self.auto_encoder, self.embedder = Resident.of(auto_encoder, device), Resident.of(embedder, device)
        self.writer: ClipWriter | None = None
        self._null_text, self._device = null_text, device

    def encode(self, batch: ClipBatch) -> tuple[Tensor, TextEmbedding]:
        return self.clips(batch), self.captions(batch)

    def encoded(self, batch: ClipBatch, with_frames: bool) -> ClipBatch:
        """A batch for which the methods below need neither the encoders nor the cache."""
        with self.auto_encoder.staying():
            clips = self.clips(batch)
            opening = self.openings(batch) if self._opening_use and clips.shape[2] > 1 else None
        ready: Any = {key: value for key, value in batch.items() if key not in _INPUTS}
        if with_frames:
            ready["frames"] = batch["frames"] if "frames" in batch else batch["video"]
        return cast(ClipBatch, ready | {_READY: _Ready(clips, self.captions(batch), opening)})

    @torch.no_grad()
    def clips(self, batch: ClipBatch) -> Tensor:
        """The posterior's parameters, on the device."""
        if ready := _ready(batch):
            return ready.clips
        if "cached" not in batch:
            return self.encode_clips(batch["video"])
        assert self.writer is not None
        with self.auto_encoder.staying():
            return self.writer.clips(batch)

    @torch.no_grad()
    def captions(self, batch: ClipBatch) -> TextEmbedding:
        if ready := _ready(batch):
            return ready.text
        if "cached" not in batch:
            return self.embed(batch["caption"])
        assert self.writer is not None
        with self.embedder.staying():
            return self.writer.texts(batch)

    @torch.no_grad()
    def openings(self, batch: ClipBatch) -> Opening:
        """The first frames of clips that have several."""
        if (ready := _ready(batch)) and ready.opening:
            return ready.opening
        if "opening" not in batch:
            return self.encode_opening(batch["video"][:, 0], batch["video"].shape[1])
        assert self.writer is not None
        return self.writer.openings(batch)

    def encode_opening(self, pictures: Tensor, frames: int) -> Opening:
        """For clips of this length."""
        assert self._opening_use is not None
        with self.auto_encoder.working() as auto_encoder:
            return Opening(*auto_encoder.encode_opening(pictures, self._opening_use.frames(frames)))

    def example_opening(self, latents: Tensor) -> Opening | None:
        """One of about the right shapes, on the meta device."""
        if (use := self._opening_use) is None:
            return None
        shape = self.auto_encoder.encoder.feature_shape
        features = latents.new_empty(len(latents), *shape) if use.has_features else None
        return Opening(latents[:, :, : use.frames(latents.shape[2])], features)

    def encode_clips(self, frames: Tensor) -> Tensor:
        with self.auto_encoder.working() as auto_encoder:
            encoded: Tensor = auto_encoder.encode(to_pixels(to_device(frames, self._device)))
        return encoded.contiguous()  # as from the cache: later kernels and noise depend on the layout

    def latents(self, frames: Tensor) -> Tensor:
        latents: Tensor = self.auto_encoder.encoder.sample_latents(self.encode_clips(frames))
        return latents

    def decode(self, latents: Tensor, as_float: bool = False) -> Tensor:
        with self.auto_encoder.working() as auto_encoder:
            return to_frames(auto_encoder.decode(latents), as_float)

    def embed(self, texts: Sequence[str]) -> TextEmbedding:
        with self.embedder.working() as embedder:
            return self._as_embedding(embedder(list(texts)))

    def texts(self, *batches: Sequence[str]) -> list[TextEmbedding]:
        """The embedding of each batch of texts, through the cache if there is one."""
        with self.embedder.staying():
            if self.writer is None:
                return [self.embed(texts) for texts in batches]
            return [TextEmbedding.join([*map(self.writer.text, texts)]) for texts in batches]

    def example_text(self, batch_size: int) -> TextEmbedding:
        """One of the right shapes, for which no weights are read."""
        one = self._as_embedding(self.embedder.example([""]))
        return one.map(lambda tensor: tensor.expand(batch_size, *tensor.shape[1:]))

    def _as_embedding(self, result: Any) -> TextEmbedding:
        return TextEmbedding(*([result] if isinstance(result, Tensor) else result)).to(self._device)

    @cached_property
    def null_text(self) -> TextEmbedding:
        """What a dropped caption becomes."""
        with torch.no_grad():
            return self.texts([self._null_text])[0]

    def store_texts(self, texts: Iterable[str]) -> None:
        """With the null text."""
        assert self.writer is not None
        with self.embedder.staying():
            self.writer.store_texts(chain([self._null_text], texts))

    def cached(
        self, dataset: MediaDataset, store: FileStore, with_frames: bool, with_video: bool = False
    ) -> CachedMedia:
        auto_encoder, obstacle = self.auto_encoder.encoder, None
        if isinstance(auto_encoder, NoAutoEncoder):
            obstacle = "the model trains on pixels"
        elif dataset.crop == "random":
            obstacle = "each random crop has other latents"
        cache = Encodings(store, "auto_encoder", layout_for(auto_encoder), obstacle, self._opening_use)
        self.writer = ClipWriter(
            cache, self.encode_clips, auto_encoder.chunk_size, self._device, self.embed, self.encode_opening
        )
        latents = math.prod(latent_shape(auto_encoder, dataset.buckets[0]._replace(frames=1)))
        return CachedMedia(dataset, cache, partial(self._entry_bytes, latents), with_frames, with_video)

    def _entry_bytes(self, latents: int) -> tuple[int, Callable[[str], int]]:
        """About the size of a latent frame's posterior (a mean and a variance per latent), and of a text."""
        is_half = torch.is_autocast_enabled(self._device.type) and self.auto_encoder.encoder.per_frame
        short_text = without_padding(self.null_text.map(Tensor.cpu))
        return 2 * latents * (2 if is_half else 4), partial(estimated_bytes, short_text)
