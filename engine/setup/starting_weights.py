"""Readies each network as `pretrain`, `init_from` and `lora` ask, before it is spread over the ranks."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...utils.config.specs import build, is_rehearsable
from ...utils.errors import UserError
from ...utils.interfaces.components import Model
from ...utils.interfaces.training import Start
from ...utils.published_names import from_published
from ...utils.registry import PRETRAIN
from ...utils.seeding import derive_seed, seed_globally
from ...utils.vgen.rank_files import RankSet
from ...utils.weights import first_release_digest, match_start, match_state, on_meta, state_digest
from ..checkpoint.locate import local_path, read_weights
from ..checkpoint.stored import MODEL, Stored
from ..memory.frozen import narrow
from ..memory.packing import unpacked_state
from ..optim.param_groups import freeze_unrated
from .initialise import initialise, materialise, supplied_state, supply
from .kept_base import kept_base
from .lora import add_adapters, base_alone, continue_adapters, merge_adapters, train_whole, trained_parameters
from .networks import Network
from .plan import Origin, Stage
from .twins import fill_twin

log = logging.getLogger(__name__)


class Beginning(NamedTuple):
    gradient_factors: Mapping[str, float] = {}  # the model's
    lora_base: str | None = None  # the hash of what the adapters adapt


def begin(networks: Mapping[str, Network], origin: Origin, stage: Stage, device: torch.device) -> Beginning:
    """Weights that are in files stay there, until the networks are placed or sharded."""
    model, start, base = networks[MODEL].module, Start(), None
    lora, resumed = stage.recipe.lora, stage.resumed
    if attached := networks[MODEL].attached:
        if lora and not resumed:
            raise UserError(
                f"lora: would freeze the '{min(attached)}' that the task adds to the model. "
                "Keep it beside the model, and give it as Trained(module) in named_networks()"
            )
        model.optional_parts = [*model.optional_parts, *attached]
    restored = networks.keys() & (resumed.networks if resumed else ())
    if lora:
        base = build_base(model, origin, resumed or origin.adapted)
    elif origin.adapted:
        _merge_run(model, origin, bool(stage.recipe.conditions))
    else:
        if resumed and (origin.pretrain or restored != networks.keys()):  # they may read the model's weights
            supply_stored(model, resumed.trained_weights("raw"), str(resumed.folder))
        elif resumed:
            _leave_empty(model)
        else:
            supply_published(model)
        start = run_strategy(model, origin, has_weights=bool(resumed or origin.init_from))
        supply(model, _initial_weights(model, origin) if origin.init_from and not resumed else start.weights)
        if origin.continued:
            log.warning(
                "The adapters of %s are merged into the model, and all of it is trained. "
                "With a lora section, such as lora={}, they would be trained alone",
                origin.adapter,
            )
            initialise(model, origin.seed)
            merge_adapters(model, origin.continued.adapters)
    if origin.continued:
        supply(model, origin.continued.whole)
    for name, network in networks.items():
        if name == MODEL or network.shares_base:
            continue
        if name in restored:
            _leave_empty(network.module)
        else:
            supply_published(network.module)
            supply(network.module, _further_weights(network, supplied_state(model), origin.stored))
    if (lora or origin.continued) and origin.last_word()[0] == "seed":
        log.warning(
            "LoRA may be adapting random weights: there is no model.pretrained, init_from or pretrain"
        )
    if lora:
        add_adapters(model, lora, origin.seed)
        if origin.continued:
            continue_adapters(model, origin.continued.adapters, lora)
            log.info("Continuing the %d adapters of %s", len(origin.continued.adapters), origin.adapter)
        log.info("LoRA of rank %d trains %s parameters", lora.rank, f"{trained_parameters(model):,}")
        for network in (network for network in networks.values() if network.shares_base):
            fill_twin(network.module, model, lora, network.is_trained)
    for network in networks.values():
        if network.is_frozen(lora) and (stage.train.frozen_dtype != "fp32" or stage.train.offload_blocks):
            initialise(network.module, origin.seed, network.copied)
            narrow(network.module, stage.train.frozen_dtype, device)
        if network.optimizer:
            freeze_unrated(network.module, network.optimizer.lr_factors)
    return Beginning(start.gradient_factors, base)


def _merge_run(model: Model, origin: Origin, has_conditions: bool) -> None:
    """Start from the base of a LoRA run, with its adapters merged in."""
    assert origin.continued
    train_whole(model, model.optional_parts if has_conditions else ())  # they are no part of the base's hash
    build_base(model, origin, origin.adapted)
    train_whole(model, ())
    merge_adapters(model, origin.continued.adapters)
    log.info("The adapters of %s are merged into the model, and all of it is trained", origin.adapter)


def supply_published(network: Model) -> None:
    for part in network.modules():
        # One that has memory was given other weights by its task.
        if (part is network or isinstance(part, Model)) and any(p.is_meta for p in part.parameters()):
            supply(part, part.published_weights())


def supply_stored(network: nn.Module, state: Mapping[str, Tensor], source: str) -> None:
    """Give it a whole state dict, which may have been stored quantised."""
    supply(network, match_state(network, _unpacked(network, state), source))


def _unpacked(network: nn.Module, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """A set of VGen's EMA files stays one, so that the files which it lacks can be named."""
    return state if isinstance(state, RankSet) else unpacked_state(network, from_published(network, state))


def _leave_empty(network: nn.Module) -> None:
    """A checkpoint fills it once it is sharded, and each rank reads only its part."""
    supply(network, {name: tensor for name, tensor in network.state_dict().items() if tensor.is_meta})


def _initial_weights(model: nn.Module, origin: Origin) -> dict[str, Tensor]:
    state = _unpacked(model, origin.initial_weights())
    return match_start(model, state, f"init_from: {origin.init_from}")


def _further_weights(
    network: Network, of_model: Mapping[str, Tensor], source: Stored | None
) -> Mapping[str, Tensor]:
    where = f"task: the network '{network.name}'"
    if network.init_from:
        if not (path := local_path(network.init_from).expanduser()).exists():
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


def build_base(model: Model, origin: Origin, adapters: Stored | None) -> str:
    """Supply the weights that LoRA adapts, and return their hash. `adapters` must have the same."""
    supply_published(model)
    if origin.pretrain and not is_rehearsable(PRETRAIN.target(origin.pretrain)):
        initialise(model, origin.seed)  # now, or it would disturb what the function draws
    seed_globally(derive_seed(origin.seed, "build", "pretrain"))
    start = run_strategy(model, origin, has_weights=origin.init_from is not None)
    supply(model, start.weights)
    if start.gradient_factors:
        log.warning("pretrain scales no gradients under LoRA, which freezes the whole base")
    if origin.init_from is not None:
        if adapters and (kept := kept_base(adapters)):
            origin = origin._replace(init_from=str(kept), stored=None)
        if not local_path(str(origin.init_from)).exists():
            # `init_from` then names the adapters' run, and cannot name their base too.
            way = f" to `cineloom export {origin.adapter}`, and start from that export" * bool(origin.adapted)
            raise UserError(
                f"init_from: the adapters' base is no longer at {origin.init_from}; give its new place{way}"
            )
        supply(model, _initial_weights(model, origin))
    initialise(model, origin.seed)
    with base_alone(model):
        digest = state_digest(model, supplied_state(model))
        expected = adapters.info["lora_base"] if adapters else digest
        is_other = expected != digest and expected != first_release_digest(model, supplied_state(model))
    if adapters and is_other:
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
