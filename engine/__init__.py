"""The launcher, the one training loop, and what surrounds it. Importing this registers its components."""

from . import job
from .optim import optimizers, schedules
from .setup import source

__all__ = ["job", "optimizers", "schedules", "source"]
