"""Frozen encoders of texts and pictures."""

from . import hashed, open_clip, tokenizers, transformers, vit

__all__ = ["hashed", "open_clip", "tokenizers", "transformers", "vit"]
