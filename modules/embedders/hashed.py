"""A frozen text embedder that needs no weights and no vocabulary."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from ...utils.interfaces.components import Embedder, TextEmbedding
from ...utils.registry import EMBEDDER

# Scripts that put no spaces between words (Thai, kana, Han) are read a character at a time.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}!-/:-@\\[-`{{-~\u2010-\u2027\u3001\u3002]+")
POSITION_WEIGHT = 0.25


@EMBEDDER.register_class()
class HashEmbedder(Embedder):
    """Gives each word a fixed random vector, derived from its hash, plus a weaker one for its position.

    Different words are nearly orthogonal, so a model can learn any vocabulary. It knows no meanings:
    a word that training never saw tells the model nothing. Words past `max_words` are left out.
    """

    dim: int

    def __init__(self, dim: PositiveInt = 64, max_words: PositiveInt = 32) -> None:
        super().__init__()
        self.dim, self.max_words = dim, max_words

    def forward(self, texts: Sequence[str]) -> TextEmbedding:
        """Tokens `[batch, 1 + max_words, dim]` and their mask. Even an empty text has a start token."""
        tokens = np.zeros((len(texts), 1 + self.max_words, self.dim), np.float32)
        for row, text in zip(tokens, texts, strict=True):
            words = _words(text)[: self.max_words]
            for position, word in enumerate(["<start>", *words]):
                row[position] = _signs(word, self.dim) + POSITION_WEIGHT * _signs(f"<{position}>", self.dim)
        embedded: Tensor = torch.from_numpy(tokens)
        return TextEmbedding(embedded, embedded.any(dim=-1))

    def exceeds_window(self, texts: Sequence[str]) -> list[bool]:
        return [len(_words(text)) > self.max_words for text in texts]


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


@lru_cache(maxsize=65536)
def _signs(word: str, dim: int) -> np.ndarray:
    digest = hashlib.shake_128(word.encode(errors="surrogatepass")).digest(-(-dim // 8))
    return np.unpackbits(np.frombuffer(digest, np.uint8))[:dim].astype(np.float32) * 2 - 1
