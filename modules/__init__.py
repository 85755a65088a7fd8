"""What the registries build. Importing this registers every built-in component."""

from . import autoencoders, conditions, diffusion, embedders, metrics, models, pretrain, tasks, visuals
from .datasets import captions, media, plain_text, vgen_plugin
from .datasets.inflection import dataset as inflection
from .models.text import blip, characters, git, inflector, prefix, vit_gpt2

__all__ = [
    "autoencoders",
    "blip",
    "captions",
    "characters",
    "conditions",
    "diffusion",
    "embedders",
    "git",
    "inflection",
    "inflector",
    "media",
    "metrics",
    "models",
    "plain_text",
    "prefix",
    "pretrain",
    "tasks",
    "vgen_plugin",
    "visuals",
    "vit_gpt2",
]
