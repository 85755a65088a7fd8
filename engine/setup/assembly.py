"""Builds a config's components through the registries, and joins them into a task."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ...utils.arguments import named_parameters
from ...utils.commits import pinning
from ...utils.config import Config
from ...utils.config.specs import SELECTORS, build, is_built_in, is_rehearsable, promises
from ...utils.errors import Mismatch, UserError
from ...utils.interfaces.base import implements
from ...utils.interfaces.components import AutoEncoder, Embedder, Model
from ...utils.interfaces.conditions import Chosen, Condition, ConditionShape
from ...utils.interfaces.data import all_buckets
from ...utils.interfaces.training import Task
from ...utils.interfaces.twins import TwinKind
from ...utils.registry import CONDITION
from ...utils.resident import Resident
from ...utils.seeding import derive_seed, seed_globally
from ...utils.weights import deferring_weights
from ..checkpoint.stored import Stored
from .encoders import ENCODERS, Encoders, encoder_specs
from .networks import Network, find_networks, mark


class Parts(NamedTuple):
    task: Task
    networks: Mapping[str, Network]  # they may still be on the meta device
    encoders: Encoders
    diffusion: Any = None
    commits: Mapping[str, str] = {}  # of the hub names that the run has read
    embedder: Embedder | None = None  # also where the task has made it one of its networks


def assemble(
    cfg: Config,
    device: torch.device,
    stored: Stored | None = None,
    vocabulary: Any = None,
    commits: Mapping[str, str] | None = None,
    with_twins: bool = True,
) -> Parts:
    """`stored` is the checkpoint or export whose weights the model is about to be given.

    `vocabulary` is for a model that names it, where `stored` has none. Hub names are read at `commits`, by
    default those of `stored`. Sampling needs none of a task's twins.
    """
    twins: TwinKind = "absent" if not with_twins else "copy" if cfg.get("lora") is None else "shared"
    with pinning(found := dict(commits or (stored.commits if stored else {}))):
        return _assembled(cfg, device, stored, vocabulary, twins)._replace(commits=found)


def _assembled(
    cfg: Config, device: torch.device, stored: Stored | None, vocabulary: Any, twins: TwinKind
) -> Parts:
    built = {key: _build(key, cfg) for key in (*ENCODERS, "diffusion")}
    widths = _model_widths(cfg, built, rehearsing=device.type == "meta")
    conditions = _conditions(cfg, widths.get("in_dim"))
    shapes = {name: _shape(chosen.condition, built["auto_encoder"]) for name, chosen in conditions.items()}
    on_meta = cfg.model is not None and promises(_target("model", cfg), "meta_init")
    with torch.device("meta") if on_meta else nullcontext():
        built["model"] = _build("model", cfg, shapes, **widths, **_stored_arguments(cfg, stored, vocabulary))
    offered = {"buckets": all_buckets(cfg.data), "data": cfg.data, "device": device}
    mark(built["model"], twins)
    with _refusing_empty_loads() if device.type != "meta" else nullcontext():
        task = _build("task", cfg, conditions, **built, **offered)
    if not isinstance(getattr(task, "model", None), nn.Module) or not implements(task.loss):
        raise UserError(f"task: {cfg.task.type} needs a torch module as 'model', and loss(model, batch)")

    beside = {key: built[key] for key in ENCODERS}
    beside |= {f"conditions.{name}": chosen.condition for name, chosen in conditions.items()}
    networks = find_networks(task, cfg, beside.values())
    if twins == "absent":
        networks = {name: network for name, network in networks.items() if not network.shares_base}
    taken = {module for network in networks.values() for module in network.module.modules()}
    for part in taken.intersection(part for part in beside.values() if isinstance(part, nn.Module)):
        Resident.of(part, device).load()
    modules = {key: part for key, part in beside.items() if isinstance(part, nn.Module) and part not in taken}
    return Parts(
        task, networks, Encoders(modules, encoder_specs(cfg)), built["diffusion"], {}, built["embedder"]
    )


def rehearse(cfg: Config, stored: Stored | None) -> Parts | None:
    """Assemble on the meta device, so that mistakes show before any weights are fetched or allocated.

    A plugin may not run there, so it takes part only if it has `rehearsable = True`.
    """
    targets = [_target(key, cfg) for key in (*ENCODERS, "diffusion", "model", "task") if cfg[key] is not None]
    targets += map(CONDITION.target, cfg.conditions)
    if not all(map(is_rehearsable, targets)):
        return None
    with torch.device("meta"):
        return assemble(cfg, torch.device("meta"), stored)


@contextmanager
def _refusing_empty_loads() -> Iterator[None]:
    """torch only warns where `load_state_dict` does nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*copying from a non-meta parameter")
        try:
            yield
        except UserWarning as error:
            raise UserError(
                "task: load_state_dict does nothing to the model or a copy of it, which have no memory yet. "
                "Give the file as the network's init_from, or use cineloom.load_weights"
            ) from error


def _target(key: str, cfg: Config) -> Any:
    return SELECTORS[key].registry.target(cfg[key])


def _build(key: str, cfg: Config, conditions: Mapping[str, Any] | None = None, **offered: Any) -> Any:
    if cfg[key] is None:
        return None
    # In a recipe without conditions, only what names them is given the empty set, and no `**kwargs`.
    if conditions or (conditions is not None and "conditions" in named_parameters(_target(key, cfg))):
        offered["conditions"] = conditions
    seed_globally(derive_seed(cfg.seed, "build", key))
    with deferring_weights(_may_defer(key, cfg)):
        return build(key, cfg[key], **offered)


def _may_defer(key: str, cfg: Config) -> bool:
    """A plugin's constructor may use pretrained weights, and so may a task without the base class."""
    task = _target("task", cfg)
    is_prepared = is_rehearsable(task) or (isinstance(task, type) and issubclass(task, Task))
    if key in ENCODERS and is_prepared:  # which a task may call or copy while it is built
        leaves_alone = is_rehearsable(task) or all(map(is_built_in, (task.__init__, task.named_networks)))
        return leaves_alone and is_built_in(_target(key, cfg))
    return key != "task" and is_prepared and is_rehearsable(_target(key, cfg))


def _conditions(cfg: Config, latent_channels: int | None) -> dict[str, Chosen]:
    for key in ("task", "model") if cfg.conditions else ():
        if cfg[key] is not None and "conditions" not in named_parameters(_target(key, cfg), inherited=True):
            raise UserError(f"conditions: the {key} {cfg[key].type} takes none")
    chosen = {}
    for index, spec in enumerate(cfg.conditions):
        seed_globally(derive_seed(cfg.seed, "build", "conditions", spec.name))
        condition = build("conditions", spec, latent_channels=latent_channels)
        if not (callable(condition) and isinstance(condition.channels, int) and condition.channels):
            raise UserError(f"conditions[{index}]: {spec.type} needs 'channels', and __call__(pixels)")
        chosen[spec.name] = Chosen(condition, spec.p_drop)
    return chosen


def _shape(condition: Condition, auto_encoder: AutoEncoder | None) -> ConditionShape:
    if condition.is_vector:
        return ConditionShape(condition.channels, None)
    if auto_encoder is None or condition.on_latents:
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
    if cfg.get("lora") and cfg.model and "base_config" in named_parameters(_target("model", cfg)):
        arguments["base_config"] = info.get("network_config")
    return {name: value for name, value in arguments.items() if value}


def _model_widths(cfg: Config, built: dict[str, Any], rehearsing: bool) -> dict[str, Any]:
    """The model's arguments that follow from the encoders."""
    auto_encoder, embedder = built["auto_encoder"], built["embedder"]
    channels = 3 if auto_encoder is None else auto_encoder.latent_channels
    offered = {"in_dim": channels, "out_dim": channels}
    if embedder is not None:
        offered |= {"context_dim": embedder.dim, "vocab_size": embedder.vocab_size}
    widths = {name: width for name, width in offered.items() if width}
    if cfg.model is None:
        return widths
    source, target = cfg.embedder and cfg.embedder.get("pretrained"), _target("model", cfg)
    if rehearsing and source and not Path(source).exists() and cfg.model.get("context_dim"):
        widths.pop("context_dim", None)  # a hub model's width is only assumed until it is downloaded
    if "vocab_size" in widths and "vocab_size" not in named_parameters(target):
        raise UserError(
            f"embedder.type: {cfg.embedder.type} gives ids, and {cfg.model.type} has no text encoder"
        )
    # A model without the base class, as written for VGen, may mean something else by these names.
    for name, width in widths.items() if isinstance(target, type) and issubclass(target, Model) else ():
        if cfg.model.get(name) not in (None, width):
            latents = "autoencoder" if cfg.auto_encoder else "data"
            origin = latents if name in ("in_dim", "out_dim") else "embedder"
            raise Mismatch(f"model.{name}: is {cfg.model[name]}, but the {origin} gives {width}")
    return widths
