"""The trainable networks. Importing this package registers them."""

from .unet2d import UNet2D
from .unet3d import UNet3D
from .unet_modelscope import ModelScopeUNet
from .video_dit import VideoDiT
from .wan import WanTransformer

__all__ = ["ModelScopeUNet", "UNet2D", "UNet3D", "VideoDiT", "WanTransformer"]
