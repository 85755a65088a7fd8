"""Under LoRA, a task's further networks are the model itself with other adapters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, Literal

import torch
from torch import nn

from ..errors import UserError
from .components import Model

#: What `Task.twin` gives: a deep copy, a `Twin`, or one that cannot be called.
TwinKind = Literal["copy", "shared", "absent"]
KIND = "_kind_of_twins"  # on the model, before the task sees it

Change = tuple[dict[str, Any], str, Any]  # a dict, a key, and its value during a twin's call

#: Those of the call that is running. The backward pass has threads, so this is no context variable.
_running: list[list[Change]] = []


class Twin(Model):
    """Holds some parts, under the model's names for them. During a call they replace the model's own.

    No weight moves, so the model may be sharded, quantised or offloaded in any way.
    """

    fixed_calls = True

    def __init__(self, model: Callable[[], nn.Module] | None) -> None:
        """`model` gives the model as it now is: in an evaluation, that is a copy."""
        super().__init__()
        self._model, self._paths = model, list[str]()

    def hold(self, parts: Mapping[str, nn.Module]) -> None:
        for path, part in parts.items():
            *parents, name = path.split(".")
            owner: nn.Module = self
            for parent in parents:
                if parent not in owner._modules:
                    owner.add_module(parent, nn.Module())
                owner = owner.get_submodule(parent)
            owner.add_module(name, part)
        self._paths = list(parts)
        self.train(self.training)

    def hidden_matrices(self) -> list[nn.Parameter]:
        """None but its adapters, which count in any network. Its other parts lie outside the blocks."""
        return []

    def forward(self, *arguments: Any, **named: Any) -> Any:
        if self._model is None:
            raise UserError("task: a teacher or a critic is there only in training and in `evaluate`")
        model, changes = self._model(), list[Change]()
        for path in self._paths:
            parent, _, name = path.rpartition(".")
            changes.append((model.get_submodule(parent)._modules, name, self.get_submodule(path)))
        if self.training != model.training:
            changes += [(vars(part), "training", self.training) for part in model.modules()]
        with _applying(changes):
            return model(*arguments, **named)


def as_called_now(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a part of a pass that is recomputed: it then has the twin's parts again, if it has them now."""
    if torch.compiler.is_compiling() or not _running:  # a compiled one is recomputed from its graph
        return function
    changes = _running[-1]

    @wraps(function)
    def again(*arguments: Any, **named: Any) -> Any:
        with _applying([] if _running and _running[-1] is changes else changes, changes):
            return function(*arguments, **named)

    return again


@contextmanager
def _applying(changes: list[Change], call: list[Change] | None = None) -> Iterator[None]:
    before = [(place, key, place[key]) for place, key, _ in changes]
    for place, key, value in changes:
        place[key] = value
    _running.append(changes if call is None else call)
    try:
        yield
    finally:
        _running.pop()
        for place, key, value in before:
            place[key] = value
