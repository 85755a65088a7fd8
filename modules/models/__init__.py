"""The trainable networks. Importing this package registers them."""

from .video_dit import VideoDiT

__all__ = ["VideoDiT"]
