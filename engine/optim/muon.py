"""Muon (Jordan et al. 2024) for hidden matrices, and AdamW for all else.

torch's own takes nothing but 2D parameters, one at a time, and always computes in bfloat16, where the
rounding of another number of ranks changes an update by percents. Every rank would also repeat all its work.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...utils.errors import UserError
from ..distributed.matrices import SharedMatrices
from ..distributed.shards import local
from .adamw import AdamW

MOMENTUM = "momentum_buffer"
ADAMW_RMS = 0.2  # the usual size of AdamW's update at a rate of 1 (Liu et al. 2025)

# An iteration maps each singular value s to `a s + b s^3 + c s^5`. As in Polar Express (Amsel et al. 2025),
# each polynomial is the nearest to a constant over the range that the one before it leaves, widened by 2% for
# rounding. The first is fitted from 0.03 up, so that no large value falls to near 0. It may be repeated.
Quintic = tuple[float, float, float]
RAISING = (4.05587, -10.98339, 7.71563)
CLOSING = ((3.91599, -9.9457, 6.84746), (3.71262, -6.63897, 3.99402))


class Muon(AdamW):
    def __init__(
        self,
        groups: Any,
        hidden: SharedMatrices,
        momentum: float,
        iterations: int,
        lr_factor: float,
        **adamw: Any,
    ) -> None:
        super().__init__(groups, **adamw)
        self._hidden, self._momentum, self._lr_factor = hidden, momentum, lr_factor
        self._function = partial(_like_adamw, iterations=iterations, eps=adamw["eps"])

    def _init_group(self, group: dict[str, Any], *tensor_lists: list[Tensor]) -> Any:
        others = [parameter for parameter in group["params"] if parameter not in self._hidden]
        return super()._init_group(group | {"params": others}, *tensor_lists)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = super().step(closure)
        for batch in self._hidden.batches:
            if parameters := [parameter for parameter in batch if parameter.grad is not None]:
                self._step_matrices(parameters)
        return loss

    def _step_matrices(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter][MOMENTUM] = torch.zeros_like(parameter)
        gradients = [local(parameter.grad) for parameter in parameters]
        momenta = [local(self.state[parameter][MOMENTUM]) for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - self._momentum)
        updates = dict(zip(parameters, torch._foreach_lerp(gradients, momenta, self._momentum), strict=True))
        self._hidden.transform(self._function, updates)
        for group in self.param_groups:
            if chosen := [parameter for parameter in group["params"] if parameter in updates]:
                weights, lr = [local(parameter) for parameter in chosen], group["lr"] * self._lr_factor
                if group["weight_decay"]:
                    torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
                torch._foreach_add_(weights, [updates[p] for p in chosen], alpha=-lr)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """AdamW would look for a count of steps beside each momentum."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        states = state_dict["state"]
        if any((MOMENTUM in state) != (parameters[i] in self._hidden) for i, state in states.items()):
            raise UserError(
                "optimizer: Muon's stored state is for other hidden matrices than the model has now. "
                "Restore the model's hidden_matrices(), or start a new run with init_from"
            )
        super().load_state_dict(
            state_dict | {"state": {i: s for i, s in states.items() if MOMENTUM not in s}}
        )
        for index, state in states.items():
            if MOMENTUM in state:
                self.state[parameters[index]] = {MOMENTUM: state[MOMENTUM].to(parameters[index].device)}


def _like_adamw(matrices: Tensor, iterations: int, eps: float) -> Tensor:
    """An orthogonal matrix has a root mean square of one over the root of its longer side."""
    return orthogonalise(matrices, iterations, eps).mul_(ADAMW_RMS * math.sqrt(max(matrices.shape[1:])))


def orthogonalise(x: Tensor, iterations: int, eps: float) -> Tensor:
    """Bring the singular values of each of `[matrices, rows, columns]` to within 0.15 of 1, overwriting `x`.

    That holds down to about `4 ** -iterations` of the largest. Smaller ones end lower, and zeros stay zeros.
    """
    short, long = sorted(x.shape[1:])
    is_tall = x.shape[1] > short
    quintics = [RAISING] * (iterations - len(CLOSING)) + [*CLOSING]
    # For an oblong matrix it is cheaper to iterate on the Gram matrix. That squares the condition number,
    # so it starts afresh after three iterations at most, and is not done in half precision.
    passes = -(-iterations // 3) if 2 * long > 3 * short and x.dtype.itemsize > 2 else iterations
    x.div_(_norm(x).clamp_(min=eps))
    for index in range(passes):
        gram = x.mT @ x if is_tall else x @ x.mT
        if index == 0:  # a tighter bound on the largest singular value, for almost nothing
            bound = _norm(gram).clamp_(min=1 / short)
            gram.div_(bound)
            x.div_(bound.sqrt())
        factor = _factor(gram, quintics[index * iterations // passes : (index + 1) * iterations // passes])
        x = x @ factor if is_tall else factor @ x
    return x


def _factor(gram: Tensor, quintics: Sequence[Quintic]) -> Tensor:
    """What these iterations together multiply a matrix by, given its Gram matrix."""
    (a, b, c), *later = quintics
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor @ _factor(factor @ gram @ factor, later) if later else factor


def _norm(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms
