"""Readies each network as `pretrain`, `init_from` and `lora` ask, before it is spread over the ranks."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from ...utils.config import Config
from ...utils.config.specs import build, is_rehearsable
from ...utils.errors import UserError
from ...utils.interfaces.training import Start
from ...utils.registry import PRETRAIN
from ...utils.seeding import derive_seed, seed_globally
from ...utils.weights import match_start, on_meta, state_digest
from ..checkpoint.locate import read_weights
from ..checkpoint.stored import MODEL, Stored
from ..optim.param_groups import freeze_unrated
from .initialise import materialise
from .lora import add_adapters, trained_parameters
from .networks import Network
from .plan import Origin

log = logging.getLogger(__name__)


class Beginning(NamedTuple):
    """What is left to do once the networks are sharded."""

    weights: dict[str, Mapping[str, Tensor]]  # by network, some of its state dict
    gradient_factors: Mapping[str, float] = {}  # the model's
    lora_base: str | None = None  # the hash of what the adapters adapt


def begin(
    networks: Mapping[str, Network], origin: Origin, lora: Config | None, resumed: Stored | None
) -> Beginning:
    model, start, base = networks[MODEL].module, Start(), None
    if attached := networks[MODEL].attached:
        if lora and not resumed:
            raise UserError(
                f"lora: would freeze the '{min(attached)}' that the task adds to the model. "
                "Keep it beside the model, and give it as Trained(module) in named_networks()"
            )
        model.optional_parts = [*model.optional_parts, *attached]
    if lora:
        base = build_base(model, origin, resumed)
    else:
        start = run_strategy(model, origin, has_weights=bool(resumed or origin.init_from))
        if origin.init_from and not resumed:
            start = start._replace(weights=_initial_weights(model, origin))
    weights = {MODEL: start.weights}
    for name, network in networks.items():
        if name != MODEL and not (resumed and name in resumed.networks):
            weights[name] = _further_weights(network, model.state_dict() | dict(start.weights), origin.stored)
    if lora:
        if origin.last_word()[0] == "seed":
            log.warning(
                "LoRA may be adapting random weights: there is no model.pretrained, init_from or pretrain"
            )
        add_adapters(model, lora, origin.seed)
        log.info("LoRA of rank %d trains %s parameters", lora.rank, f"{trained_parameters(model):,}")
    for network in networks.values():
        if network.optimizer:
            freeze_unrated(network.module, network.optimizer.lr_factors)
    return Beginning(weights, start.gradient_factors, base)


def _initial_weights(model: nn.Module, origin: Origin) -> dict[str, Tensor]:
    return match_start(model, origin.initial_weights(), f"init_from: {origin.init_from}")


def _further_weights(
    network: Network, of_model: Mapping[str, Tensor], source: Stored | None
) -> Mapping[str, Tensor]:
    where = f"task: the network '{network.name}'"
    if network.init_from:
        if not (path := Path(network.init_from).expanduser()).exists():
            raise UserError(f"{where} starts from {path}, which does not exist")
        return match_start(network.module, read_weights(path), f"{where}, from {path}")
    if network.is_trained and source and network.name in source.networks and not network.copied:
        return match_start(network.module, source.trained_weights(None, network.name), f"{where}, init_from")
    keys = {key: key.rpartition(".") for key in network.module.state_dict()}
    copied = network.copied
    sources = {
        key: f"{copied[part]}.{name}".lstrip(".") for key, (part, _, name) in keys.items() if part in copied
    }
    # What is still on the meta device is seeded as the model's is.
    return {key: of_model[s] for key, s in sources.items() if s in of_model and not of_model[s].is_meta}


def build_base(model: nn.Module, origin: Origin, adapters: Stored | None) -> str:
    """Give a model that LoRA adapts all its weights, and return their hash. `adapters` must have the same."""
    materialise(model, "", origin.seed)
    seed_globally(derive_seed(origin.seed, "build", "pretrain"))
    start = run_strategy(model, origin, has_weights=origin.init_from is not None)
    model.load_state_dict(start.weights, strict=False)
    if start.gradient_factors:
        log.warning("pretrain scales no gradients under LoRA, which freezes the whole base")
    if origin.init_from is not None:
        if not Path(origin.init_from).exists():
            raise UserError(
                f"init_from: the adapters' base is no longer at {origin.init_from}; give its new place"
            )
        model.load_state_dict(_initial_weights(model, origin), strict=False)
    digest = state_digest(model)
    if adapters and adapters.info["lora_base"] != digest:
        key, source = origin.last_word()
        raise UserError(
            f"{key}: the weights from {source} are not the base that the adapters in {adapters.folder} "
            "were trained on"
        )
    return digest


def run_strategy(model: nn.Module, origin: Origin, has_weights: bool) -> Start:
    """What the `PRETRAIN` function leaves to apply. On the meta device, it only checks its arguments."""
    if (spec := origin.pretrain) is None:
        return Start()
    if not is_rehearsable(PRETRAIN.target(spec)):
        if on_meta():
            return Start()
        materialise(model, "", origin.seed)  # it may read or change any weight
    result = build("pretrain", spec, model=model, has_weights=has_weights)
    if isinstance(result, Start):
        if unknown := {*result.weights, *result.gradient_factors} - model.state_dict().keys():
            raise UserError(f"pretrain: {spec.type} names '{min(unknown)}', which the model lacks")
        return result
    returned = result[0] if isinstance(result, tuple) and result else result  # VGen's give (model, step)
    if isinstance(returned, nn.Module) and returned is not model:
        raise UserError(f"pretrain: {spec.type} must change the model in place, not return another")
    return Start()
