"""Measures of what a model makes. Importing this registers those of `eval.metrics`."""

from . import clips, frechet

__all__ = ["clips", "frechet"]
