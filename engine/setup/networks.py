"""Finds a task's networks, and settles for each whether and how it is trained."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...utils.config import Config, resolve_section
from ...utils.errors import UserError
from ...utils.interfaces.base import attributes
from ...utils.interfaces.components import Model
from ...utils.interfaces.training import Frozen, Task, Trained
from ..checkpoint.stored import MODEL

SEARCH_DEPTH = 3  # through this many of a task's helper objects


@dataclass(frozen=True)
class Network:
    name: str
    module: Model
    optimizer: Config | None = None  # None if it is frozen
    schedule: Config | None = None
    ema_decay: float | None = None
    every: int = 1
    init_from: str | None = None
    copies_model: bool = False

    @property
    def is_trained(self) -> bool:
        return self.optimizer is not None

    @property
    def is_spread(self) -> bool:
        """Whether it follows `parallel.strategy`. A frozen one without blocks gains nothing from that."""
        return self.is_trained or bool(self.module.repeated_blocks())


def find_networks(task: Task, recipe: Config, components: Collection[Any]) -> dict[str, Network]:
    """The model first. `components` are what the task was given, and need no naming."""
    named = {MODEL: Trained(task.model), **task.named_networks()}
    networks = {name: _settled(name, role, task, recipe) for name, role in named.items()}
    owners: dict[Tensor, str] = {}
    for name, network in networks.items():
        for parameter in network.module.parameters():
            if owners.setdefault(parameter, name) != name:
                raise UserError(f"task: the networks '{owners[parameter]}' and '{name}' share weights")
    if not any(network.is_trained for network in networks.values()):
        raise UserError("task: none of its networks is trained")

    known = {*owners, *(p for part in components if isinstance(part, nn.Module) for p in part.parameters())}
    for name, value in _held(task).items():  # `requires_grad_(False)` says as much as `Frozen`
        weights = list(value.parameters()) if isinstance(value, nn.Module) else []
        if weights and name not in networks and not any(p.requires_grad or p in known for p in weights):
            networks[name] = Network(name, Model.adapt(value), copies_model=_is_copy(value, task.model))
            known.update(weights)
    for path, stray in _parameters_within(task, SEARCH_DEPTH):
        if stray.requires_grad and stray not in known:
            # What a helper object holds, or a task without the base class, may never meet the loss.
            if stray.is_meta or (isinstance(task, Task) and "." not in path):
                _refuse_stray(path)
            stray.register_hook(lambda _, path=path: _refuse_stray(path))
    return networks


def _settled(name: str, role: Trained | Frozen, task: Task, recipe: Config) -> Network:
    where = f"task: the network '{name}'"
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name)):
        raise UserError(f"{where} needs a name of letters, digits, - and _")
    if not (isinstance(role, Trained | Frozen) and isinstance(role.module, nn.Module)):
        raise UserError(f"{where} should be Trained(module) or Frozen(module), of a torch module")
    if name == MODEL and (role.module is not task.model or role.init_from):
        raise UserError(f"{where} should be the task's model, which starts from the config's init_from")
    init_from = None if role.init_from is None else str(role.init_from)
    is_copy = name != MODEL and _is_copy(role.module, task.model)
    network = Network(name, Model.adapt(role.module), init_from=init_from, copies_model=is_copy)
    if isinstance(role, Frozen):
        role.module.requires_grad_(False).eval()
        return network
    decay = recipe.ema.decay if role.ema is None else role.ema
    if not (isinstance(role.every, int) and role.every > 0 and 0 <= (decay or 0) < 1):
        raise UserError(f"{where} needs a whole number above 0 as 'every', and an 'ema' from 0 to below 1")
    inherited = recipe.optimizer | (
        {} if name == MODEL else {"lr_factors": {}}
    )  # they name the model's parts
    try:
        optimizer = resolve_section("optimizer", inherited, role.optimizer)
        schedule = resolve_section("schedule", recipe.schedule, role.schedule)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    return replace(network, optimizer=optimizer, schedule=schedule, ema_decay=decay, every=role.every)


def _is_copy(module: nn.Module, model: nn.Module) -> bool:
    """Whether all its weights are the model's, as a `copy.deepcopy` has them. The model may have more."""
    own, theirs = module.state_dict(), model.state_dict()
    return type(module).__name__ == type(model).__name__ and all(
        name in theirs
        and (t.shape, t.device) == (theirs[name].shape, theirs[name].device)
        and (t.is_meta or torch.equal(t, theirs[name].to(t.dtype)))
        for name, t in own.items()
    )


def _held(owner: object) -> Mapping[str, Any]:
    if not isinstance(owner, nn.Module):
        return attributes(owner)
    plain = {name: value for name, value in vars(owner).items() if name not in ("_modules", "_parameters")}
    return plain | owner._modules | owner._parameters


def _parameters_within(owner: object, depth: int) -> Iterator[tuple[str, Tensor]]:
    """Each with the path of attributes to its module."""
    for name, value in _held(owner).items():
        for leaf in tree_leaves(value):
            if isinstance(leaf, nn.Module):
                yield from ((name, parameter) for parameter in leaf.parameters())
            elif isinstance(leaf, nn.Parameter):
                yield name, leaf
            elif depth and not isinstance(leaf, type | ModuleType):
                yield from ((f"{name}.{path}", p) for path, p in _parameters_within(leaf, depth - 1))


def _refuse_stray(path: str) -> NoReturn:
    raise UserError(
        f"task: its '{path}' has weights that are neither trained nor frozen. Give their module as "
        "Trained(module) or Frozen(module) in the task's named_networks()"
    )
