"""The public Python API, whose names `cineloom.__all__` lists. Importing this registers every component."""

# ruff: noqa: F401, F403

from ..modules.metrics.captions import cider
from ..modules.tasks.diffusion import DiffusionTask
from ..utils.errors import Unfit, Unreadable, UserError
from ..utils.interfaces.components import AutoEncoder, Denoiser, Diffusion, Embedder
from ..utils.interfaces.data import Dataset
from ..utils.interfaces.training import Frozen, Hook, Task, Trained
from ..utils.media.read import read_clip
from ..utils.registry import *
from .commands.train import train
from .pipeline import load, load_weights
