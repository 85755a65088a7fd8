"""Noising processes, with their losses and samplers. Importing this package registers them."""

from .flow import FlowMatching
from .gaussian import GaussianDiffusion
from .guidance import guided

__all__ = ["FlowMatching", "GaussianDiffusion", "guided"]
