"""The registries under VGen's module name, for `from utils.registry_class import MODEL`."""

from cineloom import (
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
]
