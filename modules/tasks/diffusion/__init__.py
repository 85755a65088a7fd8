"""Text-conditioned diffusion, on latents or on pixels."""

from .task import DiffusionTask as DiffusionTask
