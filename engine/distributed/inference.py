"""Whole copies of networks for previews and evaluation.

They need no collectives, so ranks may do unequal work, and the trained weights are never swapped.
"""

import copy
import io
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...utils.interfaces.base import attributes
from .shards import whole

_UNCOPYABLE = (io.IOBase, ModuleType, type(threading.Lock()), type(threading.RLock()))

Replacements = Mapping[str, Mapping[str, Tensor]]  # by network, some of its parameters


class WholeCopies:
    """Make this before the networks are wrapped or sharded, as it keeps their plain structure."""

    def __init__(self, task: Any, modules: Mapping[str, nn.Module]) -> None:
        self._task, self._modules = task, modules
        self._skeletons = {
            name: self._copy_with(module, {key: t.to("meta") for key, t in _tensors(module).items()}).eval()
            for name, module in modules.items()
        }

    def of(self, name: str, replacements: Replacements) -> nn.Module:
        """One network in eval mode. A collective."""
        if (module := self._modules.get(name)) is None:
            return self._task.model  # type: ignore[no-any-return]  # it is frozen and whole
        new = replacements.get(name, {})
        tensors = {key: whole(new.get(key, t)).to(t.dtype) for key, t in module.named_parameters()}
        tensors |= {key: buffer.clone() for key, buffer in module.named_buffers()}
        return self._copy_with(self._skeletons[name], tensors)

    @contextmanager
    def in_task(self, replacements: Replacements) -> Iterator[nn.Module]:
        """Within this, the task's attributes lead to copies of all its networks. It gives the model's."""
        copies: dict[nn.Module, nn.Module] = {}
        for name, module in self._modules.items():
            parts = dict(self.of(name, replacements).named_modules())
            copies |= {part: parts[path] for path, part in module.named_modules() if path in parts}
        model, held = self._task.model, attributes(self._task)
        before = {
            key: value
            for key, value in held.items()
            if any(isinstance(leaf, nn.Module) and leaf in copies for leaf in tree_leaves(value))
        }
        held.update(tree_map_only(nn.Module, lambda part: copies.get(part, part), before))
        try:
            with torch.no_grad():
                yield copies.get(model, model)
        finally:
            held.update(before)

    def _copy_with(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
        """A copy of `module`'s structure around the given tensors. Tied weights stay tied."""
        # A forward hook that leaves features with the task, or with a helper of it, must reach the real one.
        helpers = [value for value in attributes(self._task).values() if not isinstance(value, nn.Module)]
        memo: dict[int, Any] = {id(value): value for value in (self._task, *helpers)}
        for name, old in _tensors(module).items():
            memo[id(old)] = (
                nn.Parameter(tensors[name], False) if isinstance(old, nn.Parameter) else tensors[name]
            )
        for value in (value for part in module.modules() for value in vars(part).values()):
            if isinstance(value, Tensor) and not value.is_leaf:  # as `weight_norm` leaves behind
                memo[id(value)] = value.detach()
            elif isinstance(value, _UNCOPYABLE):
                memo[id(value)] = value
        return copy.deepcopy(module, memo)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())
