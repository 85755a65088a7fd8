"""Gathers in half precision those weights of a sharded block that autocast would round anyway.

So a block computes what it does unsharded, from half of the bytes. Its other weights and its inputs keep
their type, and the shards and all gradients stay float32.
"""

from collections.abc import Callable, Collection
from functools import partial
from inspect import isfunction
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from ...utils.interfaces.components import Model
from .blocks import repeated_blocks

LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)

Slots = Collection[tuple[nn.Module, str]]  # parameters, each by its layer and its name there


def rounded_slots(model: Model) -> dict[nn.Module, Slots]:
    """For each block, the trained float32 parameters of its plain linear and convolutional layers."""
    deciding = set(filter(_sets_autocast, {type(part) for part in model.modules()}))
    exact = [*model.float32_parts(), *(part for part in model.modules() if type(part) in deciding)]
    kept = {parameter for part in exact for parameter in part.parameters()}
    for part in model.modules():
        is_plain = "forward" not in vars(part) and any(type(part).forward is kind.forward for kind in LAYERS)
        own = part.named_parameters(recurse=False)
        kept.update(p for name, p in own if not (is_plain and name in ("weight", "bias")))
    return {
        block: [
            (layer, name)
            for layer in block.modules()
            for name, parameter in layer.named_parameters(recurse=False)
            if parameter.requires_grad and parameter.dtype == torch.float32 and parameter not in kept
        ]
        for block in repeated_blocks(model)
    }


def rounded_names(model: Model) -> set[str]:
    """The same parameters, by their names in `model`."""
    rounded = {layer.get_parameter(name) for slots in rounded_slots(model).values() for layer, name in slots}
    return {name for name, parameter in model.named_parameters() if parameter in rounded}


def _sets_autocast(kind: type) -> bool:
    """Whether one of its methods names `autocast`, or is decorated by it, as a float32 router's would."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    codes = [member.__code__ for member in members if isfunction(member)]
    return any("autocast" in code.co_names or code.co_name == "decorate_autocast" for code in codes)


def gather_rounded(block: Any, slots: Slots, dtype: torch.dtype) -> None:
    """Call this right after `fully_shard`, whose one policy would round all of a block's weights."""
    if not slots:
        return
    rounded = {layer.get_parameter(name) for layer, name in slots}
    for state in block._get_fsdp_state()._fsdp_param_group.fsdp_params:
        _set_policy(state, dtype if state.sharded_param in rounded else None)
    widen_without_autocast(block, slots)


def _set_policy(state: Any, dtype: torch.dtype | None) -> None:
    """`state` is FSDP's own of one parameter."""
    set_dtypes, make_whole = state.init_dtype_attrs, state.init_unsharded_param

    def with_float32_gradient() -> None:
        make_whole()
        if state.unsharded_param.grad is None:  # a block's gradients are reduced together, in one type
            state.unsharded_param.grad_dtype = torch.float32

    state.init_dtype_attrs = lambda policy: set_dtypes(MixedPrecisionPolicy(dtype, torch.float32))
    if dtype:
        state.init_unsharded_param = with_float32_gradient


def widen_without_autocast(block: nn.Module, slots: Slots) -> None:
    """Let the block and its layers take float32 inputs where autocast is off, as it is in a hook."""
    block.forward = partial(_widened, block.forward, slots)
    for layer in {layer for layer, _ in slots} - {block}:
        layer.forward = partial(_widened_layer, layer)  # around a bound method, each would compile anew


def _widened_layer(layer: nn.Module, /, *arguments: Any, **named: Any) -> Any:
    slots = [(layer, name) for name, parameter in layer._parameters.items() if parameter is not None]
    return _widened(type(layer).forward, slots, layer, *arguments, **named)


def _widened(forward: Callable[..., Any], slots: Any, /, *arguments: Any, **named: Any) -> Any:
    found = [(layer._parameters, name, layer._parameters[name]) for layer, name in slots]
    if torch.is_autocast_enabled(found[0][2].device.type):
        return forward(*arguments, **named)
    try:
        for parameters, name, parameter in found:
            # Unlike a cast, this does not round the gradient on its way back.
            parameters[name] = parameter + parameter.new_zeros(1, dtype=torch.float32)
        return forward(*arguments, **named)
    finally:
        for parameters, name, parameter in found:
            parameters[name] = parameter
