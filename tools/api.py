"""The public Python API. Importing this registers every built-in component."""

from ..modules.metrics.captions import cider
from ..utils.errors import UserError
from ..utils.media.read import read_clip
from ..utils.registry import (
    AUTO_ENCODER,
    CONDITION,
    DATASETS,
    DIFFUSION,
    DISTRIBUTION,
    EMBEDDER,
    ENGINE,
    HOOK,
    METRIC,
    MODEL,
    PRETRAIN,
    TASK,
    VISUAL,
)
from .commands.train import train
from .pipeline import load, load_weights

__all__ = [
    "AUTO_ENCODER",
    "CONDITION",
    "DATASETS",
    "DIFFUSION",
    "DISTRIBUTION",
    "EMBEDDER",
    "ENGINE",
    "HOOK",
    "METRIC",
    "MODEL",
    "PRETRAIN",
    "TASK",
    "VISUAL",
    "UserError",
    "cider",
    "load",
    "load_weights",
    "read_clip",
    "train",
]
