"""Finds the config with which a recipe's run was last started."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..storage.remote import Remote
from ..storage.urls import is_url
from .locations import check_locations
from .parse import parse_yaml, read_yaml

CONFIG = "config.yaml"


def earlier_config(content: Mapping[str, Any]) -> dict[str, Any]:
    """Empty for a new run. The mirror's comes first, since a machine's own folder may be empty or stale."""
    check_locations(content)
    match content:
        case {"checkpoint": {"mirror": str(place)}} if place != "none":
            file = Remote.at(place if is_url(place) else str(Path(place).expanduser().absolute())) / CONFIG
            with suppress(FileNotFoundError):
                found = parse_yaml(file.read_bytes().decode(errors="replace"), str(file))
                return found if isinstance(found, dict) else {}
    named = [resume] if isinstance(resume := content.get("resume"), str) and resume != "auto" else []
    files = (Path(str(folder), CONFIG).expanduser() for folder in (content["run_dir"], *named))
    stored = next(filter(Path.is_file, files), None)
    return read_yaml(stored) if stored else {}
