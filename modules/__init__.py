"""What the registries build. Importing this registers every built-in component."""

from . import autoencoders, diffusion, embedders, models, pretrain, tasks, visuals
from .datasets import media, vgen_plugin

__all__ = [
    "autoencoders",
    "diffusion",
    "embedders",
    "media",
    "models",
    "pretrain",
    "tasks",
    "vgen_plugin",
    "visuals",
]
