"""Autoencoders, and their posteriors."""

from . import kl, posteriors

__all__ = ["kl", "posteriors"]
