"""Makes a network follow its `sequence_split`. No tensor changes its name."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from ....utils.config.specs import promises
from ....utils.errors import UserError
from ....utils.interfaces.components import Model, SequenceSplit, Tokens
from .group import SequenceGroup
from .slices import Slice

SLICE = "sequence slice"  # a block's further input, which its recomputation is given again


def split_of(network: Model) -> SequenceSplit | None:
    return network.sequence_split() if promises(type(network), "sequence_split") else None


class Splitter:
    """Networks are split only while it is `active`, so a hook may still call one on a single rank."""

    def __init__(self, group: SequenceGroup) -> None:
        self.group = group
        self._is_active, self._batch = False, 1
        self._slice: Slice | None = None  # of the call that is running
        self._harmless_hooks = range(RemovableHandle.next_id, 0)  # the engine's and those of `hooks`, by id

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within this, the group's ranks make the same calls with the same inputs."""
        self._is_active = True
        self._harmless_hooks = range(self._harmless_hooks.start, RemovableHandle.next_id)
        # A compiled block is recomputed from its graph, and has no need to find its slice again.
        compilable = {"skip_fwd_side_effects_in_bwd_under_checkpoint": True}
        try:
            with torch._dynamo.config.patch(compilable) if self.group.size > 1 else nullcontext():
                yield
        finally:
            self._is_active, self._slice = False, None

    def wrap(self, network: Model) -> None:
        """Call this before its blocks are recomputed. A network without a split runs whole on each rank."""
        if self.group.size == 1 or (split := split_of(network)) is None:
            return
        network.register_forward_pre_hook(self._begin, with_kwargs=True)
        for place in split.cut:
            _change(place, self._cut)
        for place in split.join:
            _change(place, self._join)
        for layer in split.attention:
            layer.forward = partial(self._attend, layer, layer.forward)
        for layer in {part for within in split.layers for part in within.modules()}:
            if _draws(layer):
                layer.forward = partial(self._drop, layer, layer.forward)
        for block in dict.fromkeys(network.repeated_blocks()):
            block.register_forward_pre_hook(self._give_slice, with_kwargs=True)
            block.forward = partial(self._take_slice, block.forward)

    def _begin(self, network: nn.Module, args: Any, kwargs: Any) -> None:
        self._batch, self._slice = len(next(filter(torch.is_tensor, tree_leaves((args, kwargs))))), None

    def _cut(self, dim: int, whole: Tensor) -> Tensor:
        if not self._is_active or whole.ndim <= dim:
            return whole
        self._slice = Slice(self.group, self._batch, whole.shape[dim])
        return self._slice.cut(whole, dim)

    def _join(self, dim: int, own: Tensor) -> Tensor:
        return self._slice.join(own, dim) if self._slice else own

    def _give_slice(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        hooks = (
            hook for part in block.modules() for hook in (*part._forward_pre_hooks, *part._forward_hooks)
        )
        if self._slice and any(hook not in self._harmless_hooks for hook in hooks):
            raise UserError(
                f"parallel.sequence: the task or the model has a forward hook in a {type(block).__name__}, "
                "which would see only a slice of the clip. The only degree that works is 1"
            )
        return args, kwargs | {SLICE: self._slice}

    def _take_slice(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """By the time that a block is recomputed, a loss may have called the network on another clip."""
        self._slice = kwargs.pop(SLICE, self._slice)
        return forward(*args, **kwargs)

    def _attend(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._slice is None:
            return forward(*args, **kwargs)
        with (attention := _Attention(self._slice)):
            output = forward(*args, **kwargs)
        if not attention.was_called:  # each slice has attended to itself alone
            raise UserError(
                f"parallel.sequence: {type(layer).__name__} must use torch's scaled_dot_product_attention"
            )
        return output

    def _drop(self, layer: Any, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return self._slice.drop(x, layer.p) if self._slice and layer.training else forward(x)


class _Attention(TorchFunctionMode):
    """Within this, torch's attention reaches over all slices."""

    def __init__(self, own: Slice) -> None:
        super().__init__()
        self._slice, self.was_called = own, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            function, self.was_called = self._slice.attend, True
        return function(*args, **kwargs or {})


def _draws(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Dropout) and 0 < layer.p < 1


def _change(place: Tokens, change: Callable[[int, Tensor], Tensor]) -> None:
    """From now on, each tensor at this place goes through `change`."""
    module, name = place.module, place.argument
    changed = partial(tree_map_only, Tensor, partial(change, place.dim))
    if name is None:
        module.register_forward_hook(lambda module, args, output: changed(output))
        return
    position = list(inspect.signature(type(module).forward).parameters).index(name) - 1  # after `self`

    def before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        args = tuple(changed(value) if index == position else value for index, value in enumerate(args))
        return args, {key: changed(value) if key == name else value for key, value in kwargs.items()}

    module.register_forward_pre_hook(before, with_kwargs=True)
