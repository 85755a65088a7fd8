"""Evaluation, previews and logging. Importing this registers the hooks that a config may name."""

from . import wandb

__all__ = ["wandb"]
