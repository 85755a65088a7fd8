"""Brings new encodings to the host without waiting for the device."""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

T = TypeVar("T")


class Outbox:
    """On CUDA, a value is copied to pinned memory in its turn, and written once that is done."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._waiting: deque[tuple[torch.cuda.Event, Callable[[Any], None], Any]] = deque()

    def send(self, value: T, write: Callable[[T], None]) -> None:
        """Have `write` called with `value` on the CPU, now or at a later `deliver`."""
        if self._device.type != "cuda":
            write(tree_map_only(Tensor, Tensor.cpu, value))
            return
        copy, copied = tree_map_only(Tensor, _to_pinned, value), torch.cuda.Event()
        copied.record()
        self._waiting.append((copied, write, copy))

    def deliver(self, wait: bool = False) -> None:
        """Write what has arrived, or with `wait`, everything."""
        if wait and self._waiting:
            self._waiting[-1][0].synchronize()
        while self._waiting and self._waiting[0][0].query():
            _, write, value = self._waiting.popleft()
            write(value)


def _to_pinned(tensor: Tensor) -> Tensor:
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor.contiguous(), non_blocking=True)
