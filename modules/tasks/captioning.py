"""Image captioning."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from ...utils.arguments import named_parameters
from ...utils.devices import to_device
from ...utils.errors import Unusable, UserError
from ...utils.interfaces.components import Embedder
from ...utils.interfaces.data import Bucket
from ...utils.interfaces.training import Input, Ranks, Task
from ...utils.media.decoder import Decoder
from ...utils.media.read import read_clip
from ...utils.media.types import Crop, MediaFile
from ...utils.registry import TASK
from ...utils.resident import Resident
from ..cache.datasets import CachedFeatures
from ..cache.encodings import Encodings
from ..cache.layouts import ByFrame
from ..cache.store import FileStore
from ..cache.writer import ClipWriter
from ..datasets.video.captions import CaptionDataset, read_middle
from ..datasets.video.inputs import media_files
from ..metrics.captions import bleu4, cider
from .language_model import next_token_loss

log = logging.getLogger(__name__)

Batch = Mapping[str, Any]


@TASK.register_class("captioning")
class CaptioningTask(Task):
    """A batch is as `CaptionDataset` gives it. Evaluation gives `cider` and `bleu4`.

    Args:
        beams: 1 decodes greedily.
        max_tokens: the most tokens of a generated caption; for a character decoder, bytes.
        length_penalty: beams rank by their log-probability over their length to this power.
    """

    dataset_type = "CaptionDataset"
    fixed_calls = True

    def __init__(
        self,
        model: Any,
        embedder: Any,
        buckets: Sequence[Bucket],
        data: Any,
        device: torch.device,
        beams: PositiveInt = 4,
        max_tokens: PositiveInt = 32,
        length_penalty: NonNegativeFloat = 1.0,
    ) -> None:
        if not all(hasattr(model, name) for name in ("tokenise", "caption")):
            raise UserError("model: the captioning task needs one with tokenise(text) and caption(pictures)")
        if embedder is not None and not Embedder.adapt(embedder).takes_pictures:
            raise UserError("embedder: captioning needs one that takes pictures, such as ViTEmbedder")
        if embedder is not None and "context_dim" not in named_parameters(type(model)):
            raise UserError(
                f"embedder: {type(model).__name__} has a vision encoder of its own; set it to null"
            )
        if max_tokens > (positions := getattr(model, "max_length", max_tokens)):
            raise UserError(
                f"task.max_tokens: {max_tokens} is more than the model's {positions} text positions"
            )
        self.model, self.device, self.beams = model, device, beams
        self._decoding = max_tokens, length_penalty
        self._embedder = None if embedder is None else Resident.of(embedder, device)
        self._bucket, self._batch_size = buckets[0], data.batch_sizes[str(buckets[0].frames)]
        self._crop = Crop("stretch" if data.dataset.get("crop", "stretch") == "stretch" else "cover")
        self._reading = data.backend, data.timeout
        self._writer: ClipWriter | None = None
        self._has_cut = False

    def weight(self, batch: Batch) -> float:
        return sum(len(self.model.tokenise(caption)) - 1 for caption in batch["caption"])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        pictures, rows = self._pictures(batch), [self.model.tokenise(text) for text in batch["caption"]]
        closing = self.model.tokenise("")[-1]
        if not self._has_cut and any(row[-1] != closing for row in rows):
            log.warning("Some captions are longer than the model's text positions, and are cut")
            self._has_cut = True
        return next_token_loss(lambda written: model(pictures, written), rows, self.device)

    def evaluate(self, model: Any, batches: Iterable[Batch], world: Ranks) -> dict[str, float]:
        mine: list[tuple[list[str], str]] = []
        for batch in batches:
            captions = model.caption(self._pictures(batch), self.beams, *self._decoding)
            mine += zip(batch["references"], captions, strict=True)
        pairs = sorted(pair for found in world.gather(mine) for pair in found)
        if not pairs:
            return {}
        references = {number: texts for number, (texts, _) in enumerate(pairs)}
        hypotheses = {number: [caption] for number, (_, caption) in enumerate(pairs)}
        return {"cider": cider(references, hypotheses), "bleu4": bleu4(references, hypotheses)}

    def inputs(self, source: str | Path) -> list[Input]:
        return [Input(str(file), file) for file in media_files(source)]

    def predict(
        self, model: Any, inputs: Sequence[Input], beams: int | None = None, mask: Any = None
    ) -> Iterator[str | Unusable]:
        options = {} if mask is None else {"mask": _read_mask(mask)}
        if options and "mask" not in named_parameters(type(model).caption):
            raise UserError(f"mask: {type(model).__name__} cannot hide patches; BlipCaptioner can")
        with Decoder(*self._reading) as decoder:
            for start in range(0, len(inputs), self._batch_size):
                read = [self._read(decoder, file) for _, file in inputs[start : start + self._batch_size]]
                captions = []
                if good := [pixels for pixels in read if isinstance(pixels, Tensor)]:
                    pictures = self._pictures({"image": torch.stack(good)})
                    captions = model.caption(pictures, beams or self.beams, *self._decoding, **options)
                yield from (item if isinstance(item, Unusable) else captions.pop(0) for item in read)

    def _read(self, decoder: Decoder, file: MediaFile) -> Tensor | Unusable:
        try:
            return read_middle(decoder, file, decoder.probe(file), self._bucket, self._crop)
        except Unusable as error:
            return error

    def _pictures(self, batch: Any) -> Tensor:
        """What the model sees: the frozen embedder's features, or without one the pixels."""
        if "cached" not in batch:
            return self._embed(batch["image"])
        assert self._embedder is not None and self._writer is not None
        with self._embedder.staying():
            return self._writer.clips(batch)[:, 0, 0]

    @torch.no_grad()
    def _embed(self, pixels: Tensor) -> Tensor:
        pixels = to_device(pixels, self.device)
        if self._embedder is None:
            return pixels
        with self._embedder.working() as embedder:
            features: Tensor = embedder(pixels)
        return features

    def can_cache(self, dataset: object) -> bool:
        return self._embedder is not None and isinstance(dataset, CaptionDataset) and dataset.crop != "random"

    def cached(self, dataset: CaptionDataset, store: FileStore) -> CachedFeatures:
        assert self._embedder is not None
        cache, example = Encodings(store, "embedder", ByFrame()), self._embedder.example
        self._writer = ClipWriter(cache, lambda clip: self._embed(clip[:, 0])[:, None, None], 1, self.device)
        blank = torch.zeros(1, self._bucket.height, self._bucket.width, 3, dtype=torch.uint8)
        return CachedFeatures(dataset, cache, lambda: example(blank.to(self.device)).nbytes)

    def encode(self, items: Iterable[Mapping[str, Any]]) -> None:
        assert self._embedder is not None and self._writer is not None
        with self._embedder.staying():
            self._writer.store(items)


def _read_mask(mask: Any) -> Tensor:
    """`[height, width]`, from 0 where it hides to 1."""
    if isinstance(mask, str | os.PathLike):
        return torch.from_numpy(read_clip(Path(mask), 1, 1)[0].mean(2) / 255)
    values = torch.as_tensor(np.array(mask, dtype=np.float32))
    if values.ndim != 2 or not math.prod(values.shape):
        raise UserError(f"mask: should be a picture or a 2D array, and has the shape {list(values.shape)}")
    return values / values.max().clamp(min=1)
