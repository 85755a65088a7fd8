"""Frozen text encoders."""

from . import hashed, open_clip, tokenizers

__all__ = ["hashed", "open_clip", "tokenizers"]
