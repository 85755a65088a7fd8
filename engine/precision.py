"""Mixed precision, and the loss scale that float16 needs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..utils.config import Config

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    half = precision != "fp32"
    # The cache would keep a cast copy of every block's weights, which undoes sharding and recomputation.
    return torch.autocast(device.type, DTYPES[precision] if half else None, enabled=half, cache_enabled=False)


@contextmanager
def cuda_kernels(cfg: Config, device: torch.device) -> Iterator[None]:
    """TF32, and cuDNN's search for its fastest kernels. Both are global, so they are put back afterwards."""
    if device.type != "cuda":
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
    matmul.allow_tf32 = cudnn.allow_tf32 = cfg.train.tf32
    # It searches again at each new shape, and how many samples have a condition changes from batch to batch.
    cudnn.benchmark = not (cfg.train.deterministic or cfg.conditions)
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = before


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
