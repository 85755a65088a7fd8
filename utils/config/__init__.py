"""Configs: plain YAML, merged as plain dicts, validated, then handed out as an `EasyDict`."""

from .load import Config, dump_config, load_config, resolve_config
from .merge import Overrides

__all__ = ["Config", "Overrides", "dump_config", "load_config", "resolve_config"]
