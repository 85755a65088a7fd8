"""Frozen T5 and CLIP text encoders, and ViT for pictures, through transformers."""

import html
import json
from collections.abc import Sequence
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from ...utils.devices import to_device
from ...utils.errors import NoCounterpart, UserError
from ...utils.interfaces.components import Embedder, TextEmbedding
from ...utils.registry import EMBEDDER
from ...utils.weights import on_meta
from ..pretrained.deferred import PublishedEncoder
from ..pretrained.hub import find, library_class
from ..pretrained.vision import VIT, find_network, preprocess, save_network
from .tokenizers import has_more_tokens

Precision = Literal["fp32", "bf16", "fp16"]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HEAD_DIM = 64  # of every published T5 v1.1 and CLIP
# Older releases of transformers give UMT5 a plain mask only.
TAKES_BIAS = tuple(map(int, version("transformers").split(".")[:2])) >= (5, 17)


class TransformersEmbedder(PublishedEncoder, Embedder):
    """A text encoder as `network`, with its `tokenizer`."""

    #: transformers' encoder class for each `model_type` that is accepted.
    encoders: ClassVar[dict[str, str]]
    looks_back: ClassVar[bool] = False  # a token attends only to earlier ones
    adjustable = ("dim",)

    def __init__(self, pretrained: str, max_length: int, dtype: Precision, dim: int | None) -> None:
        super().__init__()
        self.pretrained, self.max_length = pretrained, max_length
        self.network = None
        self.tokenizer: Any = None
        if source := find("embedder.pretrained", pretrained, "text_encoder"):
            if (kind := source.model_type) not in self.encoders:
                raise UserError(
                    f"{source}: {type(self).__name__} reads {' or '.join(self.encoders)} models, "
                    f"and this is {kind or source.config.get('_class_name')}"
                )
            self.tokenizer = None if on_meta() else source.load_tokenizer()
            cls = library_class("transformers", self.encoders[kind])
            self.open_network(partial(source.load, cls, DTYPES[dtype]), source.files)
        elif dim is not None:
            self.open_network(lambda: self.stand_in(dim).to(DTYPES[dtype]))
        #: None only on the meta device, for a hub name that came without its width.
        self.dim = None if self.network is None else self.network.config.hidden_size
        self.requires_grad_(False).eval()

    def stand_in(self, dim: int) -> Any:
        """An encoder about as large as the published ones of this width, for the memory estimate."""
        raise NotImplementedError

    def encode(self, texts: Sequence[str], hide_padding: bool) -> tuple[Tensor, Tensor]:
        """The last hidden states, float32 `[batch, max_length, dim]`, and the mask of the real tokens."""
        if self.dim is None:
            raise UserError(f"embedder.dim: a dry run downloads nothing; give the width of {self.pretrained}")
        device = self.network.device
        if device.type == "meta":
            states = torch.empty(len(texts), self.max_length, self.dim, device=device)
            return states, states[..., 0].bool()
        texts = [text.encode(errors="replace").decode() for text in texts]  # tokenizers refuse surrogates
        tokens = self.tokenizer(
            texts, padding="max_length", max_length=self.max_length, truncation=True, return_tensors="pt"
        )
        ids, mask = (to_device(tensor, device) for tensor in (tokens.input_ids, tokens.attention_mask))
        hidden = (self._attention_bias(mask.bool()) if TAKES_BIAS else mask) if hide_padding else None
        with torch.autocast(device.type, enabled=False):  # `dtype` decides; T5 overflows under float16
            output = self.network(ids, hidden)
        return output.last_hidden_state.float(), mask.bool()

    def exceeds_window(self, texts: Sequence[str]) -> list[bool]:
        return has_more_tokens(self._counter, texts, self.max_length, special=True)

    @cached_property
    def _counter(self) -> Any:
        """The tokenizer, which a build on the meta device has gone without."""
        if self.tokenizer is not None:
            return self.tokenizer
        source = find("embedder.pretrained", self.pretrained, "text_encoder")
        assert source is not None
        return source.load_tokenizer()

    def _attention_bias(self, mask: Tensor) -> Tensor:
        """`[batch, 1, length, length]`. Given a plain mask, transformers waits for the device to read it."""
        seen = mask[:, None, None].expand(-1, 1, mask.shape[1], -1)
        bias = torch.zeros_like(seen, dtype=self.network.dtype)
        return bias.masked_fill(~(seen.tril() if self.looks_back else seen), torch.finfo(bias.dtype).min)

    def save_weights(self, folder: Path) -> Path:
        self.loaded_network().save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        return folder

    def to_diffusers(self) -> dict[str, Any]:
        return {"text_encoder": self.loaded_network(), "tokenizer": self.tokenizer}


@EMBEDDER.register_class()
class T5Embedder(TransformersEmbedder):
    """The encoder of T5 (Raffel et al. 2020) or UMT5. Padding is masked, and its embeddings are zero.

    Args:
        pretrained: a hub name, a transformers folder, or a diffusers pipeline.
        max_length: tokens per text; longer texts are cut.
        dtype: the precision of the encoder's weights and arithmetic.
        clean_text: mend broken Unicode, HTML entities and white space first.
        dim: the width that a dry run assumes for a hub name.
    """

    encoders: ClassVar[dict[str, str]] = {"t5": "T5EncoderModel", "umt5": "UMT5EncoderModel"}

    def __init__(
        self,
        pretrained: str,
        max_length: PositiveInt = 128,
        dtype: Precision = "fp32",
        clean_text: bool = False,
        dim: PositiveInt | None = None,
    ) -> None:
        super().__init__(pretrained, max_length, dtype, dim)
        self.clean_text = clean_text

    def forward(self, texts: Sequence[str]) -> TextEmbedding:
        states, mask = self.encode([*map(cleaned, texts)] if self.clean_text else texts, hide_padding=True)
        return TextEmbedding(states.masked_fill(~mask[..., None], 0), mask)

    def exceeds_window(self, texts: Sequence[str]) -> list[bool]:
        return super().exceeds_window([*map(cleaned, texts)] if self.clean_text else texts)

    def stand_in(self, dim: int) -> Any:
        config = library_class("transformers", "T5Config")(
            vocab_size=256384 if dim >= 4096 else 32128,  # at that width, the larger of UMT5 and T5
            d_model=dim,
            d_ff=5 * dim // 2,
            num_heads=max(1, dim // HEAD_DIM),
            num_layers=12 if dim < 1024 else 24,
            feed_forward_proj="gated-gelu",
        )
        return library_class("transformers", "T5EncoderModel")(config)


@EMBEDDER.register_class()
class CLIPEmbedder(TransformersEmbedder):
    """CLIP's text tower (Radford et al. 2021), as Stable Diffusion and ModelScope use it.

    Args:
        pretrained: a hub name, a transformers folder, or a diffusers pipeline.
        mask: hide the padding from the denoiser. Stable Diffusion attends to all 77 positions.
        dtype: the precision of the encoder's weights and arithmetic.
        dim: the width that a dry run assumes for a hub name.
    """

    encoders: ClassVar[dict[str, str]] = {"clip_text_model": "CLIPTextModel", "clip": "CLIPTextModel"}
    looks_back = True

    def __init__(
        self, pretrained: str, mask: bool = False, dtype: Precision = "fp32", dim: PositiveInt | None = None
    ) -> None:
        super().__init__(pretrained, 77, dtype, dim)
        self.mask = mask
        if self.tokenizer is not None:  # the stock pipelines read the length from the tokenizer
            self.max_length = min(
                self.tokenizer.model_max_length, self.network.config.max_position_embeddings
            )
            self.tokenizer.model_max_length = self.max_length

    def forward(self, texts: Sequence[str]) -> TextEmbedding:
        states, mask = self.encode(texts, hide_padding=self.mask)
        return TextEmbedding(states, mask if self.mask else None)

    def exceeds_window(self, texts: Sequence[str]) -> list[bool]:
        most = self.max_length
        if self.tokenizer is None and self.network is not None:
            most = min(self._counter.model_max_length, self.network.config.max_position_embeddings)
        return has_more_tokens(self._counter, texts, most, special=True)

    def stand_in(self, dim: int) -> Any:
        config = library_class("transformers", "CLIPTextConfig")(
            hidden_size=dim,
            intermediate_size=4 * dim,
            num_attention_heads=1,
            num_hidden_layers=12 if dim < 1024 else 23,
        )
        return library_class("transformers", "CLIPTextModel")(config)

    def to_diffusers(self) -> dict[str, Any]:
        if self.mask:
            raise NoCounterpart("embedder.mask: diffusers' pipelines never hide CLIP's padding")
        return super().to_diffusers()


@EMBEDDER.register_class()
class ViTEmbedder(PublishedEncoder, Embedder):
    """ViT (Dosovitskiy et al. 2021). It turns pictures into a class token and a token for each patch.

    Args:
        pretrained: a hub name or a transformers folder.
    """

    takes_pictures = True
    statistics: Tensor

    def __init__(self, pretrained: str = "google/vit-base-patch16-224") -> None:
        super().__init__()
        source, read, self._settings = find_network("embedder.pretrained", pretrained, VIT)
        self.open_network(read, source.files if source else list)
        self.dim = self.network.config.hidden_size
        # In the state dict, they are part of the hash that checkpoints and the cache check.
        values = json.dumps([self._settings["mean"], self._settings["std"]]).encode()
        self.register_buffer("statistics", torch.tensor(list(values), dtype=torch.float32))

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 `[batch, height, width, 3]` to `[batch, tokens, dim]`."""
        size = {"image_size": self.network.config.image_size}
        tokens: Tensor = self.network(preprocess(pixels, self._settings | {"config": size})).last_hidden_state
        return tokens

    def save_weights(self, folder: Path) -> Path:
        mean, std = self._settings["mean"], self._settings["std"]
        return save_network(self.loaded_network(), folder, mean, std, self.network.config.image_size)


def cleaned(text: str) -> str:
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())
