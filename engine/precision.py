"""Mixed precision, and the loss scale that float16 needs."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    half = precision != "fp32"
    # The cache would keep a cast copy of every block's weights, which undoes sharding and recomputation.
    return torch.autocast(device.type, DTYPES[precision] if half else None, enabled=half, cache_enabled=False)


@dataclass
class LossScale:
    """Dynamic loss scaling (Micikevicius et al. 2018), with the constants of torch's `GradScaler`.

    The loop already knows whether an update is finite, on all ranks, so this needs no check of its own.
    """

    value: float = 2.0**16
    good_updates: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_updates = 0 if overflowed else self.good_updates + 1
        if overflowed:
            self.value = max(1.0, self.value / 2)
        elif self.good_updates == 2000:
            self.value, self.good_updates = self.value * 2, 0
