"""The launcher, the one training loop, and what surrounds it. Importing this registers its components."""

from . import job, optimizers, schedules

__all__ = ["job", "optimizers", "schedules"]
