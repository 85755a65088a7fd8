"""What the loop trains."""

from . import auto_encoder, captioning, diffusion, inflection, language_model

__all__ = ["auto_encoder", "captioning", "diffusion", "inflection", "language_model"]
