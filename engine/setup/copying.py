"""Copies of a module's structure around other tensors."""

import copy
import io
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.interfaces.base import attributes

_UNCOPYABLE = (io.IOBase, ModuleType, type(threading.Lock()), type(threading.RLock()))


def copy_as(module: nn.Module, convert: Callable[[Tensor], Tensor], task: object = None) -> Any:
    """With `convert` of each parameter and buffer. Tied weights stay tied."""
    # A forward hook that leaves features with the task, or with a helper of it, must reach the real one.
    helpers = [value for value in attributes(task).values() if not isinstance(value, nn.Module)]
    memo: dict[int, Any] = {id(value): value for value in (task, *helpers)}
    for parameter in module.parameters():
        new = convert(parameter)
        memo[id(parameter)] = nn.Parameter(new, new.requires_grad)
    memo |= {id(buffer): convert(buffer) for buffer in module.buffers()}
    for value in (value for part in module.modules() for value in vars(part).values()):
        if isinstance(value, Tensor) and not value.is_leaf:  # as `weight_norm` leaves behind
            memo[id(value)] = value.detach()
        elif isinstance(value, _UNCOPYABLE):
            memo[id(value)] = value
    return copy.deepcopy(module, memo)


def without_memory(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
