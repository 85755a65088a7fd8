"""Readers that turn any layout of media files and captions into one `Listing`."""

from .listing import Listing
from .source import read_listing

__all__ = ["Listing", "read_listing"]
