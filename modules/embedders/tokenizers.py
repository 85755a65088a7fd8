"""Embedders that give token ids, for a model that trains a text encoder of its own."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from ...utils.interfaces.components import Embedder, TextEmbedding
from ...utils.registry import EMBEDDER
from ...utils.weights import on_meta
from ..pretrained.hub import Published


def has_more_tokens(tokenizer: Any, texts: Sequence[str], most: int, *, special: bool) -> list[bool]:
    """For each text, whether a transformers tokenizer makes more than `most` tokens of it."""
    texts = [text.encode(errors="replace").decode() for text in texts]  # tokenizers refuse surrogates
    found = tokenizer(texts, add_special_tokens=special, truncation=True, max_length=most + 1)
    return [len(ids) > most for ids in found.input_ids]


def _padded(rows: Sequence[Sequence[int]], length: int) -> TextEmbedding:
    """Ids `[batch, length, 1]` and their mask. What does not fit is left out."""
    rows = [list(row[:length]) for row in rows]
    ids = torch.tensor([row + [0] * (length - len(row)) for row in rows])
    return TextEmbedding(ids[..., None], torch.arange(length) < torch.tensor([[len(row)] for row in rows]))


@EMBEDDER.register_class()
class ByteTokenizer(Embedder):
    """A start token, then the text's UTF-8 bytes."""

    vocab_size = 257

    def __init__(self, max_length: PositiveInt = 256) -> None:
        super().__init__()
        self.max_length = max_length

    def forward(self, texts: Sequence[str]) -> TextEmbedding:
        return _padded([[256, *text.encode(errors="replace")] for text in texts], self.max_length)

    def exceeds_window(self, texts: Sequence[str]) -> list[bool]:
        return [1 + len(text.encode(errors="replace")) > self.max_length for text in texts]


@EMBEDDER.register_class()
class Tokenizer(Embedder):
    """A transformers tokenizer. Its end token comes first, so that even an empty text has one.

    Args:
        pretrained: a folder or a hub name.
        vocab_size: stands in for a hub tokenizer's own in a dry run, which downloads nothing.
    """

    vocabulary_digest: Tensor

    def __init__(
        self,
        pretrained: str = "openai-community/gpt2",
        max_length: PositiveInt = 256,
        vocab_size: PositiveInt = 50257,
    ) -> None:
        super().__init__()
        self.max_length, self.vocab_size = max_length, vocab_size
        self._source = source = Published("embedder.pretrained", pretrained, subfolder="", config={})
        self._tokenizer = None if on_meta() and not source.is_local else source.load_tokenizer()
        if self._tokenizer is not None:
            self.vocab_size = len(self._tokenizer)
            # In the state dict, the vocabulary is part of the hash that checkpoints and the cache check.
            digest = hashlib.sha256(json.dumps(sorted(self._tokenizer.get_vocab().items())).encode()).digest()
            self.register_buffer("vocabulary_digest", torch.tensor(list(digest), dtype=torch.uint8))

    def forward(self, texts: Sequence[str]) -> TextEmbedding:
        if self._tokenizer is None:
            return _padded([[0]] * len(texts), self.max_length)
        rows = self._tokenizer(
            list(texts), add_special_tokens=False, truncation=True, max_length=self.max_length
        ).input_ids
        return _padded([[self._tokenizer.eos_token_id or 0, *row] for row in rows], self.max_length)

    def exceeds_window(self, texts: Sequence[str]) -> list[bool]:
        return has_more_tokens(self._counter, texts, self.max_length - 1, special=False)

    @cached_property
    def _counter(self) -> Any:
        """The tokenizer, which a build on the meta device may have gone without."""
        return self._tokenizer or self._source.load_tokenizer()

    def save_weights(self, folder: Path) -> Path:
        assert self._tokenizer is not None
        self._tokenizer.save_pretrained(folder)
        return folder
