"""Autoencoders, and their posteriors."""

from . import kl, posteriors, wan

__all__ = ["kl", "posteriors", "wan"]
