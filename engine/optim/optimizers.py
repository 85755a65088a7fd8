"""The optimizers that `optimizer` selects."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from ...utils.config.specs import build
from ...utils.registry import OPTIMIZER
from ..distributed.shards import local

Decay = Annotated[float, Field(ge=0, lt=1)]
Groups = list[dict[str, Any]]


class AdamW(torch.optim.AdamW):
    """Steps on each rank's own shards. On DTensors, the first step takes time quadratic in their count."""

    def _init_group(self, group: dict[str, Any], *tensor_lists: list[torch.Tensor]) -> Any:
        has_complex = super()._init_group(group, *tensor_lists)  # type: ignore[no-untyped-call]
        if group["params"] and isinstance(group["params"][0], DTensor):
            for tensors in tensor_lists:
                tensors[:] = map(local, tensors)
        return has_complex


@OPTIMIZER.register_function("AdamW")
def adamw(
    params: Groups,
    lr: NonNegativeFloat = 1e-4,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: PositiveFloat = 1e-8,
    weight_decay: NonNegativeFloat = 0.0,
) -> torch.optim.Optimizer:
    # The fused kernel walks memory, so it needs a parameter and its gradient laid out alike.
    fused = all(p.is_contiguous() and p.device.type in ("cuda", "cpu") for g in params for p in g["params"])
    return AdamW(params, lr, tuple(betas), eps, weight_decay, fused=fused or None)  # type: ignore[arg-type]


@OPTIMIZER.register_function("SGD")
def sgd(
    params: Groups,
    lr: NonNegativeFloat = 1e-2,
    momentum: Decay = 0.0,
    weight_decay: NonNegativeFloat = 0.0,
) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay)


def state_share(spec: Mapping[str, Any]) -> float:
    """The bytes that the optimizer keeps for each byte of weights, as one step on a small matrix shows."""
    with torch.device("cpu"):
        weight = torch.nn.Parameter(torch.ones(128, 128))
        weight.grad = torch.ones_like(weight)
        optimizer = build("optimizer", spec, params=[{"params": [weight]}])
        optimizer.step()
    kept = [t for t in tree_leaves(optimizer.state[weight]) if isinstance(t, torch.Tensor) and t.ndim]
    return sum(tensor.nbytes for tensor in kept) / weight.nbytes
