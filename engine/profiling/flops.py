"""Counts the arithmetic that a model's passes need: its products, without any recomputation."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from cachetools import LRUCache
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..data.loader import MicroBatch

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_PRODUCTS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__)
_SUMS_OF_PRODUCTS = (torch.addmm, torch.baddbmm, Tensor.addmm, Tensor.baddbmm)

_active: ContextVar["_Counter | None"] = ContextVar("counter", default=None)


class _Counter(TorchFunctionMode):
    """Watches a forward pass. torch's own counter would change the kernels, and with them the run."""

    flops = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        # The frozen encoders run without gradients. So does the inside of a layer with its own backward pass.
        is_within = function is F.linear and args and args[0].grad_fn is not None
        if isinstance(result, Tensor) and (torch.is_grad_enabled() or is_within):
            self.flops += _flops(function, [*args, *(kwargs or {}).values()], result)
        return result


def _flops(function: Any, values: list[Any], result: Tensor) -> int:
    """A multiplication and an addition for each term, and as many again for each factor's gradient."""
    if function is F.linear or function in _PRODUCTS:
        factors, terms = values[:2], values[0].shape[-1]
    elif function in _SUMS_OF_PRODUCTS:
        factors, terms = values[1:3], values[1].shape[-1]
    elif function in _CONVOLUTIONS:
        factors, terms = values[:2], math.prod(values[1].shape[1:])
    elif function is F.scaled_dot_product_attention:
        factors, terms = [result, result], 2 * values[1].shape[-2]
    else:
        return 0
    return int(2 * result.numel() * terms * (1 + sum(factor.requires_grad for factor in factors)))


class FlopTally:
    """Adds up the micro-batches' work. It watches only the first of each shape."""

    def __init__(self) -> None:
        self._total = 0
        self._known: LRUCache[Hashable, int] = LRUCache(4096)

    @contextmanager
    def of(self, micro: MicroBatch, turns: Hashable = ()) -> Iterator[None]:
        """Wraps the forward pass. `turns` says which networks it trains."""
        tensors = [leaf for leaf in tree_leaves(micro.batch) if isinstance(leaf, Tensor)]
        shape = micro.bucket, turns, *(tensor.shape for tensor in tensors)
        if (flops := self._known.get(shape)) is not None:
            yield
        else:
            token = _active.set(counter := _Counter())
            try:
                with counter:
                    yield
            finally:
                _active.reset(token)
            flops = self._known[shape] = counter.flops
        self._total += flops

    def take(self) -> int:
        """The total since the last call."""
        total, self._total = self._total, 0
        return total


def counting_apart(plain: Callable[..., Any], compiled: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled` is opaque to a count, which therefore watches `plain` on tensors that have no memory."""

    def run(*arguments: Any, **named: Any) -> Any:
        if _active.get() is None:
            return compiled(*arguments, **named)
        unsaved = torch.autograd.graph.saved_tensors_hooks(lambda t: None, lambda t: t)  # by a checkpoint
        with FakeTensorMode(allow_non_fake_inputs=True), unsaved:
            plain(*arguments, **named)
        with torch.overrides._pop_mode_temporarily():
            return compiled(*arguments, **named)

    return run
