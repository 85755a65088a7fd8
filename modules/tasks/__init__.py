"""What the loop trains."""

from . import auto_encoder, diffusion

__all__ = ["auto_encoder", "diffusion"]
