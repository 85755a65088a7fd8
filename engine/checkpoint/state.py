"""Maps the live networks and their optimizers to a checkpoint's tensors, and back."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map_only

from ...utils.published_names import from_published, to_published
from ...utils.weights import match_state
from ..distributed.shards import as_sharded, beside, is_cut_by_rows, whole
from ..optim.optimization import Optimization
from .stored import Checkpoint, network_prefix

log = logging.getLogger(__name__)


def tied_names(model: nn.Module) -> dict[str, str]:
    """For each further name of a shared tensor, its first name. Only that one is stored."""
    return _aliases(to_published(model, model.state_dict(keep_vars=True)))


def _aliases(state: Mapping[str, Tensor]) -> dict[str, str]:
    first: dict[int, str] = {}
    names = {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}
    return {alias: name for alias, name in names.items() if alias != name}


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    tied = _aliases(module.state_dict(keep_vars=True))
    return {name: tensor for name, tensor in module.state_dict().items() if name not in tied}


def collect_state(
    network: str, module: nn.Module, own: Optimization | None, mesh: DeviceMesh | None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A network's tensors, and its optimizer's other values. Under DDP too, a rank gives only its slice."""
    prefix, parameters = network_prefix(network), to_published(module, dict(module.named_parameters()))
    tensors = {
        f"{prefix}model/{name}": as_sharded(tensor, mesh) if name in parameters else tensor
        for name, tensor in to_published(module, _own_tensors(module)).items()
    }
    if own is None:
        return tensors, {}
    if own.ema:
        tensors |= {f"{prefix}ema/{name}": t for name, t in to_published(module, own.ema.weights).items()}
    scalars: dict[str, Any] = defaultdict(dict)
    for name, parameter in parameters.items():
        for key, value in own.optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.ndim > 0:
                alike = value.shape == parameter.shape or is_cut_by_rows(value)
                tensors[f"{prefix}optimizer/{name}/{key}"] = (
                    as_sharded(value, mesh) if alike else whole(value)
                )
            else:
                scalars[name][key] = value
    values: dict[str, Any] = {f"{prefix}optimizer": dict(scalars)}
    if own.ema:
        values[f"{prefix}ema updates"] = own.ema.updates
    shared = {key: value for key, value in own.optimizer.state.items() if not isinstance(key, Tensor)}
    if any(groups := own.group_states()) or shared:
        values[f"{prefix}optimizer groups"] = groups, shared
    return tensors, tree_map_only(Tensor, whole, values)


def restore_state(network: str, module: nn.Module, own: Optimization | None, checkpoint: Checkpoint) -> None:
    """Load a network's weights, its optimizer's state and its EMA. Rates and decays come from the config."""
    prefix = network_prefix(network)
    listed = checkpoint.listed(f"{prefix}model/")
    match_state(module, listed, str(checkpoint.folder / prefix))
    names = from_published(module, {name: name for name in listed})

    def as_stored(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        return {names.get(name, name): tensor for name, tensor in tensors}

    _read(checkpoint, f"{prefix}model/", as_stored(_own_tensors(module).items()))
    if own is None:
        return
    _restore_optimizer(prefix, as_stored(module.named_parameters()), own, checkpoint)
    if own.ema:
        own.ema.reset()
        averages = as_stored(own.ema.weights.items())
        if averaged := checkpoint.listed(f"{prefix}ema/").keys() & averages.keys():
            _read(checkpoint, f"{prefix}ema/", {name: averages[name] for name in averaged})
            step = checkpoint.info["progress"]["step"]  # the first release did not count them apart
            own.ema.updates = checkpoint.state.get(f"{prefix}ema updates", step)
        else:
            log.warning("The checkpoint has no EMA of the %s. It starts from the current weights", network)


def _restore_optimizer(
    prefix: str, parameters: Mapping[str, Tensor], own: Optimization, checkpoint: Checkpoint
) -> None:
    moments: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, like in checkpoint.listed(f"{prefix}optimizer/").items():
        name, _, moment = key.rpartition("/")
        model = parameters[name] if like.shape == parameters[name].shape else like
        moments[name][moment] = torch.empty_like(model, dtype=like.dtype, device=parameters[name].device)
    _read(checkpoint, f"{prefix}optimizer/", {f"{n}/{k}": t for n in moments for k, t in moments[n].items()})

    optimizer, names = own.optimizer, {parameter: name for name, parameter in parameters.items()}
    order = [names[p] for group in optimizer.param_groups for p in group["params"]]
    scalars = checkpoint.state.get(f"{prefix}optimizer", {})
    states = {i: found for i, name in enumerate(order) if (found := scalars.get(name, {}) | moments[name])}
    # Loading knows where a `step` belongs. It would cast all else to its parameter's type.
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
    for index, state in states.items():
        parameter, rest = parameters[order[index]], {k: v for k, v in state.items() if k != "step"}
        optimizer.state[parameter].update(tree_map_only(Tensor, partial(beside, target=parameter), rest))
    if kept := checkpoint.state.get(f"{prefix}optimizer groups"):
        groups, shared = kept
        optimizer.state.update(shared)
        for group, values in zip(optimizer.param_groups, groups, strict=False):
            group.update(values)


def _read(checkpoint: Checkpoint, prefix: str, into: Mapping[str, Tensor]) -> None:
    checkpoint.read({prefix + name: tensor for name, tensor in into.items()})
