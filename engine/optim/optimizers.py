"""The optimizers that `optimizer` selects."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch.utils._pytree import tree_leaves

from ...utils.config.specs import build
from ...utils.interfaces.components import Model
from ...utils.registry import OPTIMIZER
from ..distributed.matrices import SharedMatrices
from .adamw import AdamW, AdamW8bit
from .hidden import hidden_matrices, is_matrix
from .muon import Muon

Decay = Annotated[float, Field(ge=0, lt=1)]
Groups = list[dict[str, Any]]


@OPTIMIZER.register_function("AdamW")
def adamw(
    params: Groups,
    lr: NonNegativeFloat = 1e-4,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: PositiveFloat = 1e-8,
    weight_decay: NonNegativeFloat = 0.0,
) -> torch.optim.Optimizer:
    return AdamW(params, lr, betas, eps, weight_decay)


@OPTIMIZER.register_function("AdamW8bit")
def adamw_8bit(
    params: Groups,
    lr: NonNegativeFloat = 1e-4,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: PositiveFloat = 1e-8,
    weight_decay: NonNegativeFloat = 0.0,
) -> torch.optim.Optimizer:
    """AdamW with about 2 bytes of state for a parameter, in place of 8."""
    return AdamW8bit(params, lr, betas, eps, weight_decay)


@OPTIMIZER.register_function("Muon")
def muon(
    params: Groups,
    lr: NonNegativeFloat = 1e-4,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: PositiveFloat = 1e-8,
    weight_decay: NonNegativeFloat = 0.0,
    momentum: Decay = 0.95,
    iterations: Annotated[int, Field(ge=2, le=8)] = 4,
    matrix_lr_factor: PositiveFloat = 1.0,
    hidden_matrices: SharedMatrices | None = None,
) -> torch.optim.Optimizer:
    """Orthogonalised momentum of AdamW's size for the hidden matrices, and AdamW for the rest.

    Args:
        betas: AdamW's, for the rest.
        momentum: Nesterov's, for the hidden matrices.
        iterations: of the orthogonalisation. Each reaches directions that are four times weaker.
        matrix_lr_factor: the hidden matrices' rate, as a multiple of the rest's.
    """
    # Built by itself, it knows nothing of the network, and takes every matrix for a hidden one.
    hidden = hidden_matrices or SharedMatrices(p for group in params for p in group["params"] if is_matrix(p))
    shared = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
    return Muon(params, hidden, momentum, iterations, matrix_lr_factor, **shared)


@OPTIMIZER.register_function("SGD")
def sgd(
    params: Groups,
    lr: NonNegativeFloat = 1e-2,
    momentum: Decay = 0.0,
    weight_decay: NonNegativeFloat = 0.0,
) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay)


def state_bytes(spec: Mapping[str, Any], network: Model) -> float:
    """What the optimizer keeps for the whole network."""
    trained = sum(p.numel() * p.itemsize for p in network.parameters() if p.requires_grad)
    hidden = sum(p.numel() * p.itemsize for p in hidden_matrices(spec, network))
    return (trained - hidden) * state_share(spec) + (hidden and hidden * state_share(spec, is_hidden=True))


def state_share(spec: Mapping[str, Any], is_hidden: bool = False) -> float:
    """The bytes that the optimizer keeps for each byte of weights, as one step on a small matrix shows."""
    with torch.device("cpu"):
        weight = torch.nn.Parameter(torch.ones(128, 128))
        weight.grad = torch.ones_like(weight)
        hidden = SharedMatrices([weight] * is_hidden)
        optimizer = build("optimizer", spec, params=[{"params": [weight]}], hidden_matrices=hidden)
        optimizer.step()
    kept = [t for t in tree_leaves(optimizer.state[weight]) if isinstance(t, torch.Tensor) and t.ndim]
    return sum(tensor.nbytes for tensor in kept) / weight.nbytes
