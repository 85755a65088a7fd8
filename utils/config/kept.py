"""Decides which form of the bundled recipes a job reads, where they have changed since an earlier run."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .bundled import FIRST_RELEASE, RECIPES, Edition
from .draft import Draft, RecipeSource, automatic_type, make_draft
from .earlier import config_behind, earlier_config
from .merge import Overrides, merge

#: Keys that may name a run's weights, each with the sections that give those weights their meaning.
_WEIGHTS = {
    "init_from": ("model", "auto_encoder", "embedder", "diffusion"),
    "model.pretrained": ("model",),
    "auto_encoder.pretrained": ("auto_encoder",),
}
_KEYS_SHOWN = 8  # more are named by their sections


class Kept(NamedTuple):
    recipes: object = None  # a value of that key
    notice: str | None = None  # if today's would give another config


def kept_recipes(source: RecipeSource, overrides: Overrides) -> Kept:
    """A run keeps its own. A new one takes those of its weights' run, if today's describe other weights."""
    today = make_draft(source, overrides)
    if not today.edition.used or today.edition.choice is not None:
        return Kept()

    def as_in(stored: Mapping[str, Any]) -> tuple[object, list[str]]:
        then = make_draft(source, overrides, stored["recipes"])
        if stored["recipes"] == FIRST_RELEASE:
            then = make_draft(source, overrides, _with_edits(then, stored))
        return then.edition.record(), list(_differing(then.content, today.content))

    if stored := earlier_config(today.content):
        recipes, keys = as_in(stored)
        notice = (
            f"The run in {today.content['run_dir']} keeps the recipe that it began with. The bundled one now "
            f"differs in {_listed(keys)}: a new run_dir starts afresh with it, and an override changes a key"
        )
        return Kept(recipes, notice if keys else None)

    for key, sections in () if automatic_type(today.content) else _WEIGHTS.items():
        if isinstance(place := _at(today.content, key), str) and (stored := config_behind(place)):
            recipes, keys = as_in(stored)
            if any(k.partition(".")[0] in sections and not k.startswith("auto_encoder.fit_") for k in keys):
                return Kept(
                    recipes,
                    f"{key}: this run takes the recipe as it was when {place} was trained, to fit those "
                    f"weights. The bundled one now differs in {_listed(keys)}; recipes=current takes it",
                )
    return Kept()


def _with_edits(released: Draft, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run of the first release has no copy of its recipes, and they may have been edited in a checkout.

    Such an edit shows as a value on which today's file and the run's config agree.
    """
    today = Edition()
    return {
        name: merge(content, _agreed(today.read(name), stored))
        for name, content in released.edition.used.items()
    }


def _agreed(given: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    agreed = {}
    for key in filter(stored.__contains__, given):
        value, resolved = given[key], stored[key]
        if isinstance(value, dict) and isinstance(resolved, dict):
            if value.get("type") in (None, resolved.get("type")) and (inner := _agreed(value, resolved)):
                agreed[key] = inner
        elif _resolves_to(value, resolved):
            agreed[key] = value
    return agreed


def _resolves_to(value: Any, resolved: Any) -> bool:
    """A stored config has absolute paths. A plugin file's starts at the recipe's folder."""
    if isinstance(value, list) and isinstance(resolved, list):
        return len(value) == len(resolved) and all(map(_resolves_to, value, resolved))
    if isinstance(value, str) and isinstance(resolved, str) and resolved.startswith("/"):
        paths = (folder / os.path.expanduser(value) for folder in (Path.cwd(), RECIPES))  # noqa: PTH111
        return os.path.normpath(resolved) in map(os.path.normpath, paths)
    return bool(value == resolved)


def _differing(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        yield from [key] * (old != new)
    elif old.get("type") != new.get("type"):
        yield f"{key}.type"
    else:
        for name in old | new:
            yield from _differing(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))


def _listed(keys: list[str]) -> str:
    return ", ".join(keys if len(keys) <= _KEYS_SHOWN else dict.fromkeys(k.partition(".")[0] for k in keys))


def _at(content: Any, key: str) -> Any:
    for part in key.split("."):
        content = content.get(part) if isinstance(content, dict) else None
    return content
