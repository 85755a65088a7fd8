"""The built-in conditions. Importing this registers them."""

from . import frames, masked, pretrained, structure

__all__ = ["frames", "masked", "pretrained", "structure"]
