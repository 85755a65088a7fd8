"""Frozen text encoders."""

from . import hashed, open_clip, tokenizers, transformers

__all__ = ["hashed", "open_clip", "tokenizers", "transformers"]
