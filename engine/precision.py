"""Mixed precision, and the loss scale that float16 needs."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..utils.config import Config
from ..utils.errors import RunError, UserError
from ..utils.finite import watching_outputs
from ..utils.interfaces.training import Ranks

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
#: The extensions of x86 and of ARM that multiply in each half precision.
INSTRUCTIONS = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    half = precision != "fp32"
    # The cache would keep a cast copy of every block's weights, which undoes sharding and recomputation.
    return torch.autocast(device.type, DTYPES[precision] if half else None, enabled=half, cache_enabled=False)


def warn_if_emulated(precision: str, device: torch.device) -> None:
    if device.type != "cpu" or precision == "fp32":
        return
    if not any(map(torch.cpu.get_capabilities().get, INSTRUCTIONS[precision])):
        log.warning(
            "This CPU has no %s instructions, so train.precision=%s is slow here. "
            "train.precision=fp32 is likely to be much faster",
            precision,
            precision,
        )


@contextmanager
def refusing_overflow(precision: str) -> Iterator[None]:
    """Raises if the block makes pixels or scores that are not finite."""
    with watching_outputs() as found:
        yield
    if found:
        kind = UserError if precision == "fp16" else RunError
        raise kind(f"the model's {found[0]} are not finite. {_likely_cause(precision)}")


@contextmanager
def reporting_overflow(results: str, precision: str, world: Ranks) -> Iterator[list[str]]:
    """Only warns, and on all ranks leaves in the list what was not finite on any. A collective."""
    with watching_outputs() as found:
        yield found
    found[:] = [name for names in world.gather(found[:1]) for name in names]
    if found:
        cause = _likely_cause(precision)
        log.warning("%s mean nothing: the model's %s are not finite. %s", results, found[0], cause)


def _likely_cause(precision: str) -> str:
    if precision == "fp16":
        return "float16 overflows above 65,504, so try train.precision=bf16 or fp32 in place of fp16"
    return f"With train.precision={precision}, suspect the weights or too strong a guidance"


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
