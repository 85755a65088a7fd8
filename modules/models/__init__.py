"""The trainable networks. Importing this package registers them."""

from .unet3d import UNet3D
from .video_dit import VideoDiT

__all__ = ["UNet3D", "VideoDiT"]
