"""The base of embedders that are a pipeline's two text encoders."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from ...utils.errors import UserError
from ...utils.interfaces.components import Embedder, TextEmbedding
from ...utils.weights import on_meta
from ..pretrained.deferred import PublishedEncoder
from ..pretrained.hub import find, library_class, pipeline_index
from .tokenizers import has_more_tokens
from .transformers import DTYPES, Precision

KEY = "embedder.pretrained"


class EncoderPair(PublishedEncoder, Embedder):
    """`network` and `network_2`, with their `tokenizers`. A subclass embeds one text at a time."""

    #: For each of the two, transformers' class for each `model_type` that is accepted.
    encoders: ClassVar[tuple[dict[str, str], dict[str, str]]]
    network_2: Any

    def __init__(self, pretrained: str, max_length: int, dtype: Precision) -> None:
        super().__init__()
        self.max_length, self.tokenizers = max_length, list[Any]()
        self._pretrained = pretrained
        pipeline_index(KEY, pretrained)  # so that a dry run reads the configs of a hub name too
        for suffix, classes in zip(("", "_2"), self.encoders, strict=True):
            source = find(KEY, pretrained, f"text_encoder{suffix}")
            assert source is not None
            if source.model_type not in classes:
                raise source.mismatch(f"a {min(classes)} model")
            cls = library_class("transformers", classes[source.model_type])
            self.open_network(partial(source.load, cls, DTYPES[dtype]), source.files, f"network{suffix}")
            takes_bytes = source.model_type == "t5"  # ByT5 has no vocabulary
            self.tokenizers.append(None if on_meta() else source.load_tokenizer(not takes_bytes))
        self.dim = self.network.config.hidden_size
        self.requires_grad_(False).eval()

    def embed(self, text: str) -> TextEmbedding:
        """A batch of one."""
        raise NotImplementedError

    def blank(self) -> TextEmbedding:
        """Zeros of the same shapes."""
        raise NotImplementedError

    def zeros(self, *shape: Any) -> torch.Tensor:
        return torch.zeros(1, *shape, device=self.network.device)

    def forward(self, texts: Sequence[str]) -> TextEmbedding:
        if (device := self.network.device).type == "meta":
            return TextEmbedding.join([self.blank()] * len(texts))
        with torch.autocast(device.type, enabled=False):  # `dtype` decides
            # Tokenizers refuse surrogates.
            found = TextEmbedding.join([self.embed(text.encode(errors="replace").decode()) for text in texts])
        return found.map(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor.bool())

    def exceeds_window(self, texts: Sequence[str]) -> list[bool]:
        """That of the first encoder, whose `max_length` counts from the end of its template."""
        return has_more_tokens(self._counter, texts, self.max_length, special=False)

    @cached_property
    def _counter(self) -> Any:
        """The first tokenizer, which a build on the meta device has gone without."""
        if self.tokenizers[0] is not None:
            return self.tokenizers[0]
        source = find(KEY, self._pretrained, "text_encoder")
        assert source is not None
        return source.load_tokenizer()

    def save_weights(self, folder: Path) -> Path:
        for name, part in self.to_diffusers().items():
            part.save_pretrained(folder / name)
        return folder

    def to_diffusers(self) -> dict[str, Any]:
        parts = {"text_encoder": self.loaded_network(), "text_encoder_2": self.network_2}
        return parts | {"tokenizer": self.tokenizers[0], "tokenizer_2": self.tokenizers[1]}


def require_past_template(kept: int) -> None:
    if kept < 1:
        raise UserError(f"{KEY}: with its tokenizer, cutting off the prompt's template leaves no token")
