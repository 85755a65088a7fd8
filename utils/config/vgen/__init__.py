"""The translator for configs in VGen's dialect."""

from .translation import in_vgen_names, is_vgen, translate

__all__ = ["in_vgen_names", "is_vgen", "translate"]
