"""The optimizers that `optimizer` selects."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from ..utils.registry import OPTIMIZER

Decay = Annotated[float, Field(ge=0, lt=1)]


@OPTIMIZER.register_function("AdamW")
def adamw(
    params: Sequence[Tensor],
    lr: NonNegativeFloat = 1e-4,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: PositiveFloat = 1e-8,
    weight_decay: NonNegativeFloat = 0.0,
) -> torch.optim.Optimizer:
    # The fused kernel walks memory, so it needs a parameter and its gradient laid out alike.
    fused = all(p.is_contiguous() and p.device.type in ("cuda", "cpu") for p in params)
    return torch.optim.AdamW(params, lr, tuple(betas), eps, weight_decay, fused=fused or None)  # type: ignore[arg-type]


@OPTIMIZER.register_function("SGD")
def sgd(
    params: Sequence[Tensor],
    lr: NonNegativeFloat = 1e-2,
    momentum: Decay = 0.0,
    weight_decay: NonNegativeFloat = 0.0,
) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay)
