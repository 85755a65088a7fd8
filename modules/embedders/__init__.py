"""Frozen text encoders."""

from . import hashed, open_clip

__all__ = ["hashed", "open_clip"]
