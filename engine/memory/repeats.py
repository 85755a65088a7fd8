"""Spares a trace the middle of a run of equal blocks, by standing in for what each of them would keep."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from .tracing import Tally, tensors_in


class _Call(NamedTuple):
    kind: object  # the block's and its inputs' shapes
    live: int  # the tally as it began
    host: int
    outputs: list[Any]  # on the meta device
    structure: Any


def skip_repeats(blocks: Sequence[nn.Module], tally: Tally) -> list[_Call]:
    """The last of a run is traced too: the backward pass peaks there, or in the first.

    It returns its record of the calls, which is to be cleared between passes.
    """
    kinds = [(type(block), _shapes(list(block.parameters()))) for block in blocks]
    calls: list[_Call] = []

    def run(index: int, forward: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        inputs, live, host = tensors_in((arguments, named)), tally.live, tally.host
        kind = kinds[index], _shapes(inputs)
        if [call.kind for call in calls[-2:]] == [kind] * 2 and kinds[index] in kinds[index + 1 : index + 2]:
            last = calls[-1]
            tally.host += host - last.host
            made = _StandIn.apply(
                max(0, live - last.live), last.outputs, *inputs, *blocks[index].parameters()
            )
            output = tree_unflatten(made, last.structure)
        else:
            output = forward(*arguments, **named)
        leaves, structure = tree_flatten(output)
        is_plain = all(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in leaves)
        outputs = [torch.empty_like(leaf, device="meta") for leaf in leaves if is_plain]
        calls.append(_Call(kind if is_plain else None, live, host, outputs, structure))
        return output

    for index, block in enumerate(blocks):
        block.forward = partial(run, index, block.forward)
    return calls


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kept: int, outputs: list[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(torch.empty(kept, dtype=torch.uint8))
        ctx.like = [torch.empty_like(tensor, device="meta") for tensor in tensors]
        return tuple(torch.empty_like(output, device="cpu") for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.like, ctx.needs_input_grad[2:], strict=True)
        return (
            None,
            None,
            *(torch.empty_like(like, device="cpu") if needs else None for like, needs in wanted),
        )


def _shapes(tensors: list[Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors]
