"""What the registries build. Importing this registers every built-in component."""

from . import autoencoders, diffusion, embedders, models, tasks, visuals
from .datasets import media

__all__ = ["autoencoders", "diffusion", "embedders", "media", "models", "tasks", "visuals"]
