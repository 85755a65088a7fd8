"""Templates of HTML pages, in which users' text stays text."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def templates_beside(module_file: str) -> Environment:
    """Those of the folder `templates` next to a module."""
    return Environment(
        loader=FileSystemLoader(Path(module_file).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
