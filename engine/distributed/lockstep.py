"""Makes all ranks issue FSDP's collectives in one order, whichever blocks their batches call.

FSDP gathers a block at each call, and reduces those of its gradients that exist. So every parameter of
a called block gets a gradient, zero if need be. And before each call the ranks say which block they want
next: those that want a later one go through the gathering with the others, and compute nothing.
Autograd takes the calls in reverse, so the backward pass agrees too.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_leaves, tree_map_only

from ...utils.errors import UserError
from ..memory.offload import on_host
from .world import World

ANCHOR = "lockstep anchor"  # an input with a gradient, at which FSDP reduces the block's


class Lockstep:
    """A call is numbered `2 * block + whether it has a backward pass`."""

    def __init__(self, world: World, is_regular: bool) -> None:
        """`is_regular` promises that all ranks make the same calls, which spares them the comparing."""
        self._device, self._is_regular = world.device, is_regular
        self._blocks: list[Any] = []
        self._within: set[nn.Module] = set()
        self._parts: dict[nn.Module, list[nn.Module]] = {}  # each block's own, which a twin may replace
        self._zeros: list[Tensor] | None = None  # while a loss runs, what ties each call to it
        self._anchors: list[Tensor] = []
        self._called: set[int] = set()  # with a backward pass, in this micro-batch
        self._unreduced: set[int] = set()  # the same, in the update's earlier ones

    def shard(self, block: nn.Module, mesh: DeviceMesh) -> None:
        """Our hooks enclose those of FSDP on both sides."""
        number = 2 * len(self._blocks)
        self._blocks.append(block)
        self._within.update(block.modules())
        self._parts[block] = list(block.modules())
        block.register_forward_pre_hook(self._take_anchor, prepend=True, with_kwargs=True)
        block.register_forward_hook(self._use_all_parameters)
        fully_shard(block, mesh=mesh, ignored_params=on_host(block))
        block.register_forward_pre_hook(partial(self._wait, number), prepend=True, with_kwargs=True)
        block.register_forward_hook(lambda block, inputs, output: self._tie(output))

    def run(self, forward: Callable[[], Tensor], root: nn.Module, last: bool) -> Tensor:
        """The loss, which also depends on every call made and on the root's parameters."""
        self._zeros, self._called = None if self._is_regular else [], set()
        whole = [p for part in root.modules() if part not in self._within for p in part.parameters(False)]
        versions = [parameter._version for parameter in whole]
        loss = forward()
        if versions != [parameter._version for parameter in whole]:
            raise UserError("task: sharding would lose what its loss writes to weights. Do that in a hook")
        if self._zeros is not None:
            self._agree_on(2 * len(self._blocks))
            # Replicas exchange a block's gradients only if it is called in an update's last micro-batch.
            for call in sorted(self._unreduced - self._called) if last else ():
                self._pass_through(call)
            self._unreduced = set() if last else self._unreduced | self._called
        zeros, self._zeros = self._zeros or [], None
        return sum(zeros, loss + zero_of(whole))

    def _wait(self, number: int, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._zeros is None:
            return None
        tensors = [*self._parameters(block), *filter(torch.is_tensor, tree_leaves((args, kwargs)))]
        has_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        self._agree_on(number + has_backward)
        return (args, kwargs | {ANCHOR: self._new_anchor()}) if has_backward else None

    def _agree_on(self, wanted: int) -> None:
        while True:
            dist.all_reduce(first := torch.tensor(wanted, device="cpu"), dist.ReduceOp.MIN)
            if (call := int(first)) % 2:
                self._called.add(call)
            if call == wanted:
                return
            self._pass_through(call)

    def _pass_through(self, call: int) -> None:
        block = self._blocks[call // 2]
        state = block._get_fsdp_state()
        with torch.set_grad_enabled(bool(call % 2)):
            inputs, _ = state._pre_forward(block, (self._new_anchor(),), {})
            self._tie(state._post_forward(block, inputs, zero_of([*inputs, *self._parameters(block)])))

    def _parameters(self, block: nn.Module) -> list[nn.Parameter]:
        return [parameter for part in self._parts[block] for parameter in part.parameters(recurse=False)]

    def _new_anchor(self) -> Tensor:
        return torch.zeros((), device=self._device, requires_grad=True)

    def _take_anchor(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self._anchors = [kwargs[ANCHOR]] if ANCHOR in kwargs else []
        return args, {name: value for name, value in kwargs.items() if name != ANCHOR}

    def _use_all_parameters(self, block: nn.Module, inputs: Any, output: Any) -> Any:
        if not (zero := zero_of([*self._anchors, *self._parameters(block)])).requires_grad:
            return output
        return tree_map_only(Tensor, lambda t: t + zero.to(t.dtype) if t.is_floating_point() else t, output)

    def _tie(self, output: Any) -> None:
        if self._zeros is not None:
            self._zeros.append(zero_of(filter(torch.is_tensor, tree_leaves(output))))


def zero_of(tensors: Iterable[Tensor]) -> Tensor:
    """A zero that gives a zero gradient to each of these that takes one."""
    taking = [tensor for tensor in tensors if tensor.requires_grad]
    zero: Tensor = _Zero.apply(*taking) if taking else torch.zeros(())
    return zero


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.layouts = [(t.shape, t.dtype) for t in tensors]
        return tensors[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        zeros = {dtype: gradient.new_zeros((), dtype=dtype) for dtype in {dtype for _, dtype in ctx.layouts}}
        return tuple(zeros[dtype].expand(shape) for shape, dtype in ctx.layouts)
