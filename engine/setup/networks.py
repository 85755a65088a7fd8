"""Finds a task's networks, and settles for each whether and how it is trained."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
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
from ...utils.interfaces.twins import KIND, Twin, TwinKind
from ..checkpoint.stored import MODEL
from .lora import train_whole

MARK = "_path_as_built"  # on each part of the model, from where a deep copy takes it along
SEARCH_DEPTH = 3  # through this many of a task's helper objects


@dataclass(frozen=True)
class Network:
    name: str
    module: Model
    init_from: str | None = None
    copied: Mapping[str, str] = field(default_factory=dict)  # its parts that are copies, and the model's
    attached: Collection[str] = ()  # the parts that the task has added to the model
    optimizer: Config | None = None  # None if it is frozen
    schedule: Config | None = None
    ema_decay: float | None = None
    warms_ema: bool = True
    every: int = 1

    @property
    def is_trained(self) -> bool:
        return self.optimizer is not None

    @property
    def shares_base(self) -> bool:
        """Whether it is a twin under LoRA, which holds only what it has in place of the model's adapters."""
        return isinstance(self.module, Twin)

    def is_frozen(self, lora: Config | None) -> bool:
        """Whether it is frozen apart from any adapters, and so follows `train.frozen_dtype`."""
        return not (self.is_trained or self.shares_base) or (self.name == MODEL and lora is not None)

    @property
    def is_spread(self) -> bool:
        """Whether it follows `parallel.strategy`. A frozen one without blocks gains nothing from that."""
        return self.is_trained or bool(self.module.repeated_blocks())


def mark(model: object, twins: TwinKind) -> None:
    """Call this before the task sees the model, to tell its parts and their copies from what it adds."""
    for path, part in model.named_modules() if isinstance(model, nn.Module) else ():
        vars(part)[MARK] = id(model), path
    if isinstance(model, nn.Module):
        vars(model)[KIND] = twins


def find_networks(task: Task, recipe: Config, components: Collection[Any]) -> dict[str, Network]:
    """The model first. `components` are what the task was given, and need no naming."""
    roles = {MODEL: Trained(task.model), **task.named_networks()}
    networks = {name: _settled(name, role, task, recipe) for name, role in roles.items()}
    owners: dict[Tensor, str] = {}
    for name, network in networks.items():
        for parameter in network.module.parameters():
            if owners.setdefault(parameter, name) != name:
                raise UserError(f"task: the networks '{owners[parameter]}' and '{name}' share weights")
    if not any(network.is_trained for network in networks.values()):
        raise UserError("task: none of its networks is trained")
    if recipe.lora and recipe.conditions:
        if not (encoders := networks[MODEL].module.optional_parts):
            raise UserError(
                "lora: would freeze the conditions' encoders. Name them in the model's optional_parts"
            )
        train_whole(task.model, encoders)

    # A task without the base class looks after its own frozen modules, unless they have no weights yet.
    known = {*owners, *(p for part in components if isinstance(part, nn.Module) for p in part.parameters())}
    named = {network.module for network in networks.values()}
    for name, value in _held(task).items():
        if isinstance(value, Twin) and value not in named:  # it has no weights yet
            networks[name] = (
                _refuse_stray(name) if value.training else _settled(name, Frozen(value), task, recipe)
            )
        weights = list(value.parameters()) if isinstance(value, nn.Module) and name not in networks else []
        is_frozen = weights and not any(p.requires_grad or p in known for p in weights)
        if is_frozen and (isinstance(task, Task) or any(p.is_meta for p in weights)):
            networks[name] = _settled(name, Frozen(value), task, recipe)
            known.update(weights)
    for path, stray in _trainable_within(task, SEARCH_DEPTH):
        if stray not in known:  # what a helper object or such a task holds may never meet the loss
            if stray.is_meta or (isinstance(task, Task) and "." not in path):
                _refuse_stray(path)
            stray.register_hook(lambda _, path=path: _refuse_stray(path))
    return networks


def refuse_late_strays(task: Task, networks: Collection[Network]) -> None:
    """After an update, for the modules that the loss has made."""
    known = {parameter for network in networks for parameter in network.module.parameters()}
    for path, stray in _trainable_within(task, SEARCH_DEPTH):
        if isinstance(stray, nn.Parameter) and stray.grad is not None and stray not in known:
            _refuse_stray(path)


def _settled(name: str, role: Trained | Frozen, task: Task, recipe: Config) -> Network:
    where = f"task: the network '{name}'"
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name)):
        raise UserError(f"{where} needs a name of letters, digits, - and _")
    if not (isinstance(role, Trained | Frozen) and isinstance(role.module, nn.Module)):
        raise UserError(f"{where} should be Trained(module) or Frozen(module), of a torch module")
    network = Network(name, Model.adapt(role.module), None if role.init_from is None else str(role.init_from))
    if network.shares_base and role.init_from:
        raise UserError(
            f"{where} is a twin, which starts as the model does. For an init_from, use a deep copy"
        )
    if name != MODEL:
        network = replace(network, copied=_copied_parts(role.module, task.model))
    elif role.module is task.model and not role.init_from:
        network = replace(network, attached=_attached_parts(task.model))
    else:
        raise UserError(f"{where} should be the task's model, which starts from the config's init_from")
    if isinstance(role, Frozen):
        role.module.requires_grad_(False).eval()
        return network
    decay = recipe.ema.decay if role.ema is None else role.ema
    if not (isinstance(role.every, int) and role.every > 0 and 0 <= (decay or 0) < 1):
        raise UserError(f"{where} needs a whole number above 0 as 'every', and an 'ema' from 0 to below 1")
    inherited = recipe.optimizer | ({} if name == MODEL else {"lr_factors": {}})
    try:
        optimizer = resolve_section("optimizer", inherited, role.optimizer)
        schedule = resolve_section("schedule", recipe.schedule, role.schedule)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    network = replace(network, optimizer=optimizer, schedule=schedule, every=role.every)
    return replace(network, ema_decay=decay, warms_ema=recipe.ema.warmup is not False)


def _copied_parts(module: nn.Module, model: nn.Module) -> dict[str, str]:
    """Those that were copied from the model, and have not been given other weights since."""
    originals = {vars(part).get(MARK): (path, part) for path, part in model.named_modules()}
    copied = {}
    for path, part in module.named_modules():
        if MARK in vars(part) and (found := originals.get(vars(part)[MARK])):
            own, theirs = (
                [*m.parameters(recurse=False), *m.buffers(recurse=False)] for m in (part, found[1])
            )
            if all(map(_is_same, own, theirs)):
                copied[path] = found[0]
    return copied


def _is_same(copy: Tensor, original: Tensor) -> bool:
    if copy.is_meta or original.is_meta:
        return copy.is_meta and original.is_meta
    return torch.equal(copy, original.to(copy))


def _attached_parts(model: nn.Module) -> list[str]:
    marked = {path for path, part in model.named_modules() if MARK in vars(part)}
    added = [path for path, part in model.named_modules() if path not in marked and [*part.parameters()]]
    return [path for path in added if path and path.rpartition(".")[0] in marked]


def _held(owner: object) -> Mapping[str, Any]:
    if not isinstance(owner, nn.Module):
        return attributes(owner)
    plain = {name: value for name, value in vars(owner).items() if name not in ("_modules", "_parameters")}
    return plain | owner._modules | owner._parameters


def _trainable_within(owner: object, depth: int) -> Iterator[tuple[str, Tensor]]:
    """Each tensor that would get a gradient, with the path of attributes to its module."""
    for name, value in _held(owner).items():
        for leaf in tree_leaves(value):
            if isinstance(leaf, nn.Module | Tensor):
                tensors = leaf.parameters() if isinstance(leaf, nn.Module) else [leaf]
                yield from ((name, t) for t in tensors if t.requires_grad and t.is_leaf)
            elif depth and not isinstance(leaf, type | ModuleType):
                yield from ((f"{name}.{path}", t) for path, t in _trainable_within(leaf, depth - 1))


def _refuse_stray(path: str) -> NoReturn:
    raise UserError(
        f"task: its '{path}' has weights that are neither trained nor frozen. Make their module in the "
        "constructor, and give it as Trained(module) or Frozen(module) in named_networks()"
    )
