"""Cineloom: registry-driven, distributed training for text-to-video diffusion."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout the code folders lie beside this package; an install puts them inside it.
if not (Path(__file__).parent / "engine").is_dir():
    __path__.append(str(Path(__file__).resolve().parent.parent))

if TYPE_CHECKING:
    from .tools.api import *  # noqa: F403

__version__ = "0.1.0"

__all__ = [  # noqa: F405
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
    "OPTIMIZER",
    "PRETRAIN",
    "REWARD",
    "SAMPLER",
    "SCHEDULE",
    "TASK",
    "VISUAL",
    "AutoEncoder",
    "Dataset",
    "Denoiser",
    "Diffusion",
    "DiffusionTask",
    "Embedder",
    "Frozen",
    "Hook",
    "Task",
    "Trained",
    "Unfit",
    "Unreadable",
    "UserError",
    "cider",
    "load",
    "load_weights",
    "read_clip",
    "train",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that decoder processes and `--help` never import torch.
    if name in __all__:
        return getattr(import_module(".tools.api", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
