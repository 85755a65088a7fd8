"""The hidden matrices that an optimizer is offered."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...utils.arguments import named_parameters
from ...utils.errors import UserError
from ...utils.interfaces.components import Model
from ...utils.registry import OPTIMIZER
from ..setup.lora import DOWN, UP


def hidden_matrices(spec: Mapping[str, Any], network: Model) -> list[Tensor]:
    """Those that it names and a LoRA's factors, if they are trained and the optimizer asks for them."""
    if not takes_hidden_matrices(spec):
        return []
    named, parameters = list(network.hidden_matrices()), dict(network.named_parameters())
    if not all(isinstance(p, Tensor) for p in named) or not {*named} <= {*parameters.values()}:
        raise UserError(f"{type(network).__name__}.hidden_matrices() should give parameters of its own")
    chosen = {*named, *(p for name, p in parameters.items() if name.endswith((DOWN, UP)))}
    return [p for p in parameters.values() if p in chosen and p.requires_grad and is_matrix(p)]


def takes_hidden_matrices(spec: Mapping[str, Any]) -> bool:
    return "hidden_matrices" in named_parameters(OPTIMIZER.target(spec))


def is_matrix(parameter: Tensor) -> bool:
    """A single row or column has no directions to even out."""
    return parameter.is_floating_point() and parameter.shape[1:].numel() > 1 and len(parameter) > 1


def working_dtype(precision: str, on_cuda: bool) -> torch.dtype:
    """bfloat16 only where the gradients have been rounded to it anyway, and where it is fast."""
    return torch.bfloat16 if precision == "bf16" and on_cuda else torch.float32


def describe_split(spec: Mapping[str, Any], network: Model) -> str:
    """How many of its trained parameters go each way. Empty if the optimizer treats all alike."""
    if not takes_hidden_matrices(spec):
        return ""
    matrices = hidden_matrices(spec, network)
    hidden = sum(matrix.numel() for matrix in matrices)
    others = sum(p.numel() for p in network.parameters() if p.requires_grad) - hidden
    noun = "matrix" if len(matrices) == 1 else "matrices"
    return f"{hidden:,} in {len(matrices)} hidden {noun} and {others:,} elsewhere"
