"""Inheritance with `base:`, and overrides."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError, suggest
from ..plugins import is_plugin_file
from .bundled import FIRST_RELEASE, read_file
from .bundled import RECIPES as RECIPES
from .parse import MAX_DEPTH, parse_yaml

#: `["a.b=value"]`, VGen's `["a.b", "value"]`, or `{"a.b": value}`.
Overrides = Sequence[str] | Mapping[str, Any]

# Keys of a typed section that do not belong to its type, and so outlive a change of type.
_KEPT = {"preview": ("every", "prompts"), "optimizer": ("lr_factors",)}
# Setting one of these keys withdraws the other.
_RIVALS = {
    "train": {"steps": "epochs", "epochs": "steps"},
    "schedule": {"warmup_steps": "warmup_ratio", "warmup_ratio": "warmup_steps"},
}


def find_recipe(name: str | os.PathLike[str], folder: Path) -> Path:
    """The file `name` in `folder`, or else the bundled recipe of that name."""
    path = folder / Path(name).expanduser()
    home = folder if folder == RECIPES / FIRST_RELEASE else RECIPES  # those extend each other
    bundled = {recipe.stem: recipe for recipe in home.glob("*.yaml")}
    stem = str(name).removesuffix(".yaml")
    if path.is_file():
        return path
    if stem in bundled:
        return bundled[stem]
    raise UserError(f"{path}: no such config file or bundled recipe. {suggest(path.stem, bundled)}")


def read_recipe(path: Path, heirs: tuple[Path, ...] = (), repeats: list[str] | None = None) -> dict[str, Any]:
    """The content of a YAML file, merged over its bases. `repeats` is as for `parse_yaml`."""
    path = path.resolve()
    if path in heirs:
        raise UserError(f"base: {' -> '.join(p.name for p in (*heirs, path))} goes in a circle")
    if len(heirs) >= MAX_DEPTH:
        raise UserError(f"base: {heirs[0]} has more than {MAX_DEPTH} levels of bases")
    return inherit(read_file(path, repeats), path.parent, (*heirs, path), repeats)


def inherit(
    content: Mapping[str, Any], folder: Path, heirs: tuple[Path, ...] = (), repeats: list[str] | None = None
) -> dict[str, Any]:
    """Merge `content` over the bases that it names. They, and its plugin files, resolve from `folder`."""
    content = plain(content)
    merged: dict[str, Any] = {}
    for name in _names(content.pop("base", None), "base"):
        base = find_recipe(name, folder)
        if heirs and base.resolve() == heirs[-1] and (RECIPES / base.name).is_file():
            base = RECIPES / base.name  # the user's t2v.yaml extends the bundled one
        merged = _with_imports(merged, read_recipe(base, heirs, repeats), folder)
    return _with_imports(merged, content, folder)


def override(content: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Apply overrides. They form one layer, so their order matters only where two name the same key."""
    layer: dict[str, Any] = {}
    for key, value in overrides.items() if isinstance(overrides, Mapping) else _parse_overrides(overrides):
        parts = key.split(".")
        if not all(parts) or len(parts) > MAX_DEPTH:
            raise UserError(f"'{key}' is not a config key; write an override as section.key=value")
        for part in reversed(parts):
            value = {part: value}
        layer = combine(layer, plain(value))
    if "base" in layer:
        raise UserError("base: cannot be overridden; name that recipe with --cfg instead")
    return _with_imports(content, layer, Path.cwd())


def merge(old: Mapping[str, Any], new: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    """`new` over `old`: mappings merge, and all else is replaced. A new `type` drops the old arguments."""
    merged = dict(old) if section else _following_model(old, new)
    if "type" in old and new.get("type", old["type"]) != old["type"]:
        merged = {key: old[key] for key in _KEPT.get(section, ()) if key in old}
    for key, rival in _RIVALS.get(section, {}).items():
        if new.get(key) is not None:
            merged.pop(rival, None)
    for key, value in new.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value, f"{section}.{key}".lstrip(".")) if both else value
    return merged


def _following_model(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """`old`, in which the encoders that came from a pipeline follow the model to another one."""

    def source(content: Mapping[str, Any], key: str) -> Any:
        return content[key].get("pretrained") if isinstance(content.get(key), dict) else None

    before, after = source(old, "model"), source(new, "model")
    if not before and source(old, "auto_encoder") == source(old, "embedder"):  # both of one pipeline
        before = source(old, "embedder")
    if not before or not after or not isinstance(after, str):
        return dict(old)
    path = Path(after).expanduser()
    if path.exists() and not (path / "model_index.json").exists():  # the denoiser alone
        return dict(old)
    followers = [key for key in ("auto_encoder", "embedder") if source(old, key) == before]
    return dict(old) | {key: old[key] | {"pretrained": after} for key in followers}


def plain(value: Any) -> Any:
    """A deep copy made of dicts with text keys, lists and scalars."""
    if isinstance(value, Mapping):
        return {str(key): plain(value[key]) for key in value}  # in an EasyDict, a key can hide `items`
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def combine(old: Any, new: Any) -> Any:
    """`new` over `old` at every level, whatever their types."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: combine(old.get(key), value) for key, value in new.items()}
    return new


def _with_imports(old: Mapping[str, Any], new: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Merge, and add up the plugins: a base's components are still needed by its heirs."""
    names = _names(new.get("imports"), "imports")
    added = [str((folder / Path(n).expanduser()).resolve()) if is_plugin_file(n) else n for n in names]
    return merge(old, new) | {"imports": list(dict.fromkeys([*old.get("imports", []), *added]))}


def _names(value: Any, key: str) -> list[str]:
    names = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name.strip() and "\0" not in name for name in names):
        raise UserError(f"{key}: should be a name or a list of names, got {value!r}")
    return names


def _parse_overrides(words: Sequence[str]) -> Iterator[tuple[str, Any]]:
    remaining = map(str, [words] if isinstance(words, str) else words or ())
    for word in remaining:
        key, equals, text = word.partition("=")
        if not equals:
            text = next(remaining, "")
        if not text.strip():
            raise UserError(f"{key}: the override has an empty value; write {key}=VALUE")
        yield key, parse_yaml(text, f"override {key}")
