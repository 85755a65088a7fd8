"""What differs between a stored config and the present one, and which of that a resume cannot take."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...utils.config.merge import plain
from ...utils.config.schema import AutoEncoder
from ...utils.config.specs import SELECTORS, frozen_section
from ...utils.interfaces.base import Component, declared

# These say where a job starts or what it leaves beside its checkpoints, and not what the run is.
_UNLISTED = ("run_dir", "resume", "init_from", "lora.init_from", "lora.inherited", "lora.snapshots")
_RECORDS = ("inherited", "recipes")  # where the settings came from
# The stored weights have their meaning only with these components as they were.
_FIXED = ("model", "auto_encoder", "embedder", "diffusion")
_FIXED_TYPES = ("task.type", "optimizer.type")
_FIT_DEFAULTS = AutoEncoder.model_construct().model_dump()


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = (json.dumps(value, ensure_ascii=False) for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"


def config_changes(stored: Mapping[str, Any], cfg: Mapping[str, Any]) -> list[Change]:
    unlisted = list(_UNLISTED)
    if (stored.get("lora") or {}).get("init_from") and cfg.get("lora"):  # that file decided these
        unlisted += [f"lora.{key}" for key in cfg["lora"].get("inherited", ())]
    return [
        change
        for change in _differences("", stored, plain(cfg))
        if change.key not in unlisted and not change.key.startswith(_RECORDS)
    ]


def breaks_resume(change: Change, cfg: Mapping[str, Any]) -> bool:
    section, _, argument = change.key.partition(".")
    if section == "conditions":
        return _meanings(change.old) != _meanings(change.new)
    if section not in _FIXED:
        return section == "lora" or change.key in _FIXED_TYPES
    if argument in ("", "type"):
        return True
    selector = SELECTORS[section]
    adjustable = declared(selector.registry.target(cfg[section]), Component, "adjustable")
    # Pretrained weights may move. Their hash is checked when they have loaded.
    moved = argument == "pretrained" and change.old and change.new
    return not (moved or argument.partition(".")[0] in (*adjustable, *selector.reserved))


def why_no_effect(change: Change, cfg: Mapping[str, Any]) -> str | None:
    """If `change` is to something that only a new run reads."""
    if change.key.startswith("auto_encoder.fit_"):
        return "only a new run_dir fits the autoencoder again"
    if change.key == "model.pretrained" and not cfg["lora"]:
        return "the run has its own weights. A new run_dir starts from it"
    return None


def _meanings(conditions: list[dict[str, Any]] | None) -> dict[str, Any]:
    """All but how often each is dropped, and where its weights lie, which their hash checks."""
    return {spec["name"]: spec | {"p_drop": None, "pretrained": None} for spec in conditions or ()}


def encoder_changes(stored: Mapping[str, Any], cfg: Mapping[str, Any], name: str) -> str:
    """The changes that make `cfg`'s encoder another one than that of a stored config."""
    key = name.partition(".")[0]
    old, new = (frozen_section(config, name) for config in (stored, cfg))
    changes = config_changes(*({key: spec if key == name else [spec]} for spec in (old, new)))
    return ", ".join(str(change) for change in changes if breaks_resume(change, cfg))


def shared_argument_changes(stored: Mapping[str, Any], cfg: Mapping[str, Any]) -> list[Change]:
    """How two models differ in the arguments that both have. Some, such as a head count, change no shape."""
    old, new = stored.get("model") or {}, plain(cfg["model"] or {})
    names = [name for name in new if name in old and name not in ("type", "pretrained")]
    changes = (change for name in names for change in _differences(f"model.{name}", old[name], new[name]))
    return [change for change in changes if breaks_resume(change, cfg)]


def process_changes(stored: Mapping[str, Any], cfg: Mapping[str, Any]) -> list[Change]:
    """How two diffusion processes differ in what the model sees or predicts. That changes no shape."""
    old, new = stored.get("diffusion"), plain(cfg["diffusion"])
    changes = _differences("diffusion", old, new) if old and new else ()
    return [change for change in changes if breaks_resume(change, cfg)]


def _differences(key: str, old: Any, new: Any) -> Iterator[Change]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield Change(key, old, new)
    elif old.get("type") != new.get("type"):
        yield Change(f"{key}.type", old.get("type"), new.get("type"))
    else:
        if key in SELECTORS:  # a component may have gained arguments since, and a fit names only a few
            defaults = plain(SELECTORS[key].defaults(new)) | (_FIT_DEFAULTS if key == "auto_encoder" else {})
            old, new = defaults | old, defaults | new
        for name in {**old, **new}:
            yield from _differences(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
