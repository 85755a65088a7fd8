"""Configs: plain YAML, merged as plain dicts, validated, then handed out read-only."""

from .frozen import Config
from .load import dump_config, load_config, load_run_config, resolve_config, resolve_section
from .merge import Overrides

__all__ = [
    "Config",
    "Overrides",
    "dump_config",
    "load_config",
    "load_run_config",
    "resolve_config",
    "resolve_section",
]
