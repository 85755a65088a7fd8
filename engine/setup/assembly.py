"""Builds a config's components through the registries, and joins them into a task."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ...utils.arguments import named_parameters
from ...utils.config import Config
from ...utils.config.specs import SELECTORS, build, is_built_in
from ...utils.errors import UserError
from ...utils.interfaces.base import implements
from ...utils.interfaces.components import Model
from ...utils.interfaces.conditions import Chosen, ConditionShape
from ...utils.interfaces.data import all_buckets
from ...utils.interfaces.training import Task
from ...utils.registry import CONDITION
from ...utils.seeding import derive_seed, seed_globally
from ..checkpoint.stored import Stored
from .encoders import Frozen
from .initialise import builds_on_meta
from .pretraining import run_strategy

ENCODERS = ("auto_encoder", "embedder")
COMPONENTS = (*ENCODERS, "diffusion", "model", "task")


class Parts(NamedTuple):
    task: Task  # its model may still be on the meta device
    frozen: Frozen


def assemble(
    cfg: Config, device: torch.device, stored: Stored | None = None, vocabulary: Any = None
) -> Parts:
    """`stored` is the checkpoint or export whose weights the model is about to be given.

    `vocabulary` is for a model that names it, where `stored` has none.
    """
    built = {key: _build(key, cfg) for key in (*ENCODERS, "diffusion")}
    widths = _model_widths(cfg, built, rehearsing=device.type == "meta")
    conditions = _conditions(cfg, widths.get("in_dim"))
    if conditions:
        widths["conditions"] = {
            name: _shape(c.condition, built["auto_encoder"]) for name, c in conditions.items()
        }
    on_meta = cfg.model is not None and builds_on_meta(_target("model", cfg))
    with torch.device("meta") if on_meta else nullcontext():
        built["model"] = _build("model", cfg, **widths, **_stored_arguments(cfg, stored, vocabulary))
    built |= {"conditions": conditions} if conditions else {}
    task = _build("task", cfg, **built, buckets=all_buckets(cfg.data), data=cfg.data, device=device)
    if not isinstance(getattr(task, "model", None), nn.Module) or not implements(task.loss):
        raise UserError(f"task: {cfg.task.type} needs a torch module as 'model', and loss(model, batch)")

    Model.adapt(task.model)
    trained = set(task.model.modules())
    beside = {key: built[key] for key in ENCODERS}
    beside |= {f"conditions.{name}": chosen.condition for name, chosen in conditions.items()}
    modules = {key: part for key, part in beside.items() if isinstance(part, nn.Module)}
    return Parts(task, Frozen({key: m for key, m in modules.items() if m not in trained}, cfg))


def rehearse(cfg: Config, stored: Stored | None = None) -> None:
    """Assemble on the meta device, so that mistakes show before any weights are fetched or allocated.

    Plugins may not run there, so with any of them the mistakes show in the real assembly.
    """
    targets = [_target(key, cfg) for key in COMPONENTS if cfg[key] is not None]
    if all(map(is_built_in, [*targets, *map(CONDITION.target, cfg.conditions)])):
        with torch.device("meta"):
            task = assemble(cfg, torch.device("meta"), stored).task
            run_strategy(cfg, task.model, has_weights=stored is not None or cfg.init_from is not None)


def _target(key: str, cfg: Config) -> Any:
    return SELECTORS[key].registry.target(cfg[key])


def _build(key: str, cfg: Config, **offered: Any) -> Any:
    if cfg[key] is None:
        return None
    seed_globally(derive_seed(cfg.seed, "build", key))
    return build(key, cfg[key], **offered)


def _conditions(cfg: Config, latent_channels: int | None) -> dict[str, Chosen]:
    for key in ("task", "model") if cfg.conditions else ():
        if cfg[key] is not None and "conditions" not in named_parameters(_target(key, cfg)):
            raise UserError(f"conditions: the {key} {cfg[key].type} takes none")
    chosen = {}
    for index, spec in enumerate(cfg.conditions):
        seed_globally(derive_seed(cfg.seed, "build", "conditions", spec.name))
        condition = build("conditions", spec, latent_channels=latent_channels)
        if not (callable(condition) and isinstance(condition.channels, int) and condition.channels):
            raise UserError(f"conditions[{index}]: {spec.type} needs 'channels', and __call__(pixels)")
        chosen[spec.name] = Chosen(condition, spec.p_drop)
    return chosen


def _shape(condition: Any, auto_encoder: Any) -> ConditionShape:
    if getattr(condition, "is_vector", False):
        return ConditionShape(condition.channels, None)
    if auto_encoder is None or getattr(condition, "on_latents", False):
        return ConditionShape(condition.channels, (1, 1))
    return ConditionShape(
        condition.channels, (auto_encoder.temporal_compression, auto_encoder.spatial_compression)
    )


def _stored_arguments(cfg: Config, stored: Stored | None, vocabulary: Any) -> dict[str, Any]:
    """What spares a model its `pretrained` folder and its data. Adapters still need their base's folder."""
    info = stored.info if stored else {}
    arguments = {
        "network_config": None if cfg.get("lora") else info.get("network_config"),
        "vocabulary": info.get("vocabulary") or vocabulary,
    }
    return {name: value for name, value in arguments.items() if value}


def _model_widths(cfg: Config, built: dict[str, Any], rehearsing: bool) -> dict[str, Any]:
    """The model's arguments that follow from the encoders."""
    channels = getattr(built["auto_encoder"], "latent_channels", None) if built["auto_encoder"] else 3
    offered = {
        "in_dim": channels,
        "out_dim": channels,
        "context_dim": getattr(built["embedder"], "dim", None),
    }
    source = cfg.embedder and cfg.embedder.get("pretrained")
    if rehearsing and source and not Path(source).exists() and cfg.model and cfg.model.get("context_dim"):
        del offered["context_dim"]  # a hub model's width is only assumed until it is downloaded
    if vocab_size := getattr(built["embedder"], "vocab_size", None):  # it gives token ids
        if cfg.model is not None and "vocab_size" not in named_parameters(_target("model", cfg)):
            raise UserError(
                f"embedder.type: {cfg.embedder.type} gives ids, and {cfg.model.type} has no text encoder"
            )
        offered["vocab_size"] = vocab_size
    widths = {name: width for name, width in offered.items() if width is not None}
    if cfg.model is not None and is_built_in(_target("model", cfg)):
        for name, width in widths.items():
            if cfg.model.get(name) not in (None, width):
                latents = "autoencoder" if cfg.auto_encoder else "data"
                origin = latents if name in ("in_dim", "out_dim") else "embedder"
                raise UserError(f"model.{name}: is {cfg.model[name]}, but the {origin} gives {width}")
    return widths
