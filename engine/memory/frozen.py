"""`train.frozen_dtype`: layers that store their weight in a narrow type, and widen it for each use."""

from collections import Counter
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.deferred import Deferred, loaded
from ...utils.interfaces.components import Model
from ..setup.initialise import replace_parameter, source_of
from .packing import Packing, packing

# Those whose weight autocast rounds anyway. Norms, biases and embeddings stay in float32.
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def frozen_layers(network: Model) -> list[Any]:
    """The layers whose weight is frozen, is their own alone, and may be rounded."""
    uses = Counter(parameter for _, parameter in network.named_parameters(remove_duplicate=False))
    exempt = {layer for part in network.float32_parts() for layer in part.modules()}
    weights = {m: stored_weight(m) for m in network.modules() if isinstance(m, LAYERS) and m not in exempt}
    return [layer for layer, w in weights.items() if w is not None and not w.requires_grad and uses[w] == 1]


def stored_key(layer: nn.Module) -> str:
    return layer.packing.key if isinstance(layer, _Narrow) else "weight"


def stored_weight(layer: nn.Module) -> Any:
    return layer._parameters.get(stored_key(layer))


def packings(network: Model, kind: str) -> dict[Any, Packing]:
    """How each frozen layer would be stored. The few outside the blocks are sensitive, and not quantised."""
    blocks = network.repeated_blocks() or [network]
    within = {layer for block in blocks for layer in block.modules()}
    return {
        layer: packing(kind if layer in within else "bf16", layer.weight.shape)
        for layer in (frozen_layers(network) if kind != "fp32" else ())
    }


def narrow(network: Model, kind: str, device: torch.device) -> None:
    """Store its frozen layers as `kind`. Weights that are still in their files are converted as they load."""
    for layer, stored_as in packings(network, kind).items():
        source = source_of(layer, "weight")
        weight = layer.weight if source is None else source
        value: Tensor = stored_as.deferred(weight, device)
        if weight.is_meta:
            value = torch.empty(value.shape, dtype=value.dtype, device="meta")
        elif not isinstance(weight, Deferred):
            value = loaded(value)
        replace_parameter(layer, "weight", stored_as.key, value, later=source is not None)
        layer.__class__, layer.packing = _narrow_class(layer.__class__), stored_as


class _Narrow(nn.Module):
    packing: Packing

    @property
    def weight(self) -> Tensor:
        stored = stored_weight(self)
        return self.packing.unpack(stored, _compute_type(stored.device))

    def __reduce_ex__(self, protocol: Any) -> Any:  # pickle could not find its class by that name
        return _empty_layer, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[no-untyped-call]


class _NarrowLinear(_Narrow):
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        stored = stored_weight(self)
        dtype = _compute_type(x.device, otherwise=x.dtype)
        if stored.dtype == dtype or not (x.requires_grad and torch.is_grad_enabled()):
            return F.linear(x, self.packing.unpack(stored, dtype), self.bias)
        return _Linear.apply(x, stored, self.bias, self.packing, dtype)  # type: ignore[no-any-return]


class _Linear(torch.autograd.Function):
    """Widens the weight again in the backward pass. Autograd would keep each layer's wide copy until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stored: Tensor, bias: Any, stored_as: Packing, dtype: Any) -> Tensor:
        ctx.save_for_backward(stored)
        ctx.stored_as = stored_as
        return F.linear(x, stored_as.unpack(stored, dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.stored_as.unpack(*ctx.saved_tensors, gradient.dtype)
        return gradient @ weight, None, None, None, None


@cache
def _narrow_class(kind: Any) -> type:
    return type(kind.__name__, (_NarrowLinear if kind.forward is nn.Linear.forward else _Narrow, kind), {})


def _empty_layer(kind: type) -> Any:
    return object.__new__(_narrow_class(kind))


def _compute_type(device: torch.device, otherwise: torch.dtype = torch.float32) -> torch.dtype:
    is_mixed = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_mixed else otherwise
