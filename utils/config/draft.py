"""A recipe merged with its bases and overrides and given its run folder, before anything is validated."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ..errors import UserError
from ..registry import DEFAULTS
from ..storage.urls import is_url
from .bundled import FIRST_RELEASE, Edition, released_file
from .merge import Overrides, find_recipe, inherit, override, read_recipe

#: A file, a bundled name or a mapping.
RecipeSource = str | os.PathLike[str] | Mapping[str, Any]


class Draft(NamedTuple):
    content: dict[str, Any]
    edition: Edition
    vgen_notices: list[str] | None = None  # None unless the recipe is in VGen's dialect


def make_draft(source: RecipeSource, overrides: Overrides, recipes: object = None) -> Draft:
    """`recipes` is a value of that key, and counts unless the recipe or an override gives one."""
    today = _with_released_sections(source, overrides, Edition())
    if (choice := today.content.get("recipes")) is None and (choice := recipes) is None:
        return today
    draft = _with_released_sections(source, overrides, Edition(choice))
    return draft._replace(content=draft.content | {"run_dir": today.content["run_dir"]})


def automatic_type(content: Mapping[str, Any]) -> str | None:
    """The `model.type`, if it is one such as `auto` that stands for defaults."""
    match content:
        case {"model": {"type": str(kind)}} if kind in DEFAULTS:
            return kind
    return None


def _with_released_sections(source: RecipeSource, overrides: Overrides, edition: Edition) -> Draft:
    """Naming the type that a bundled recipe was released with keeps the arguments that it had for it."""
    draft = _merged(source, overrides, edition)
    replaced = [
        key
        for key, section in draft.content.items()
        if (own := {_type_of(recipe.get(key)) for recipe in edition.used.values()} - {None})
        and _type_of(section) not in {None, *own}
    ]
    if not replaced or not all(released_file(name).is_file() for name in edition.used):
        return draft
    released = _merged(source, overrides, Edition(FIRST_RELEASE)).content
    return draft._replace(content=draft.content | {key: released[key] for key in replaced})


def _type_of(section: object) -> str | None:
    return str(section["type"]) if isinstance(section, Mapping) and "type" in section else None


def _merged(source: RecipeSource, overrides: Overrides, edition: Edition) -> Draft:
    from ..vgen.translation import is_vgen, translate  # they need this package's schema

    repeats: list[str] = []  # of keys, which only VGen allows
    with edition.in_force():
        if isinstance(source, Mapping):
            name, folder, content = "run", Path.cwd(), inherit(source, Path.cwd(), repeats=repeats)
        else:
            path = find_recipe(source, Path())
            name, folder, content = path.stem, path.parent, read_recipe(path, repeats=repeats)
        if is_vgen(content):
            content, notices = translate(content, folder, name, overrides, repeats)
            return Draft(content, edition, notices)
    if repeats:
        raise UserError(repeats[0])
    if automatic_type(content := override(content, overrides)):
        name += "-" + _source_name(content["model"].get("pretrained"), content.get("init_from"))
    return Draft({"run_dir": _default_run_dir(name, overrides)} | content, edition)


def _source_name(pretrained: object, init_from: object) -> str:
    """Another model is another run. A checkpoint is named after its run too."""
    if pretrained or not init_from:
        return Path(str(pretrained)).name
    path = Path(os.path.normpath(Path(str(init_from)).absolute()))
    return f"{path.parent.parent.name}-{path.name}" if path.parent.name == "checkpoints" else path.name


def _default_run_dir(recipe: str, overrides: Overrides) -> str:
    """One recipe on other data is another run, and must not resume the first."""
    match override({}, overrides):
        case {"data": {"path": str(text)}} if text.isprintable():
            return "runs/" + re.sub(r"[^\w.]+", "-", "-".join([recipe, *_names_of(text)])).strip("-")
    return f"runs/{recipe}"


def _names_of(data_path: str) -> list[str]:
    """A folder's name, or a file's stem after its folder's. A URL counts as a file if it has a suffix."""
    if is_url(data_path):
        key = PurePosixPath(data_path.partition("://")[2])
        is_file = key.suffix[1:2].isalpha() and key.parent.name and not data_path.endswith("/")
        return [key.parent.name, key.stem] if is_file else [key.name]
    path = Path(data_path).expanduser().absolute()
    return [path.parent.name, path.stem] if path.suffix and not path.is_dir() else [path.resolve().name]
