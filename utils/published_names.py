"""The names that tensors have in transformers' published files, which its releases leave alone.

Those in memory change: ViT's `encoder.layer.0.attention.attention.query` is `layers.0.attention.q_proj`
in later releases. So hashes and stored tensors use the published ones, by the library's own table.
Each function takes any module, and changes only the names of the transformers networks within it.
"""

import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .libraries import library

T = TypeVar("T")


def to_published(module: nn.Module, named: Mapping[str, T]) -> dict[str, T]:
    """`named`, whose keys are the names of `module`'s tensors, under the published ones."""
    table = _table(module)
    return {_renamed(name, table): value for name, value in named.items()}


def from_published(module: nn.Module, named: Mapping[str, T]) -> dict[str, T]:
    """The reverse. Names that are the module's own already, as the first release stored them, stay."""
    table = {published: own for own, published in _table(module).items()}
    return {_renamed(name, table): value for name, value in named.items()}


def as_published(module: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A whole state dict as the files have it, also where the library splits or joins their tensors."""
    result = dict(state)
    for prefix, network in _networks(module):
        own = {name.removeprefix(prefix): result.pop(name) for name in state if name.startswith(prefix)}
        result |= {prefix + name: tensor for name, tensor in _reverted(network, own).items()}
    return result


def _renamed(name: str, table: Mapping[str, str]) -> str:
    """What is added to a layer, such as an adapter, follows the layer."""
    start = name
    while start and start not in table:
        start = start.rpartition(".")[0]
    return table[start] + name.removeprefix(start) if start else name


def _table(module: nn.Module) -> dict[str, str]:
    """The published name of each tensor and each innermost layer that has another in memory."""
    table = {}
    for prefix, network in _networks(module):
        tensors = chain(
            network.named_parameters(remove_duplicate=False), network.named_buffers(remove_duplicate=False)
        )
        marks = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors}
        published = {id(mark): name for name, mark in _reverted(network, marks).items()}
        for name, mark in marks.items():
            if (other := published.get(id(mark), name)) != name:
                table[prefix + name] = prefix + other
                layer = name.rpartition(".")[0]
                if not any(True for _ in network.get_submodule(layer).children()):
                    table[prefix + layer] = prefix + other.rpartition(".")[0]
    return table


def _networks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost models of transformers, each with what its names start with."""
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:  # then there are none
        return
    if isinstance(module, modeling.PreTrainedModel):
        yield prefix, module
        return
    for name, part in module._modules.items():
        if part is not None:
            yield from _networks(part, f"{prefix}{name}.")


def _reverted(network: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo all that the library may do on loading, and not only what this network's files needed."""
    # The library goes by the class, which sharding and adapting replace with a subclass.
    stock: Any = next(kind for kind in type(network).__mro__ if kind.__module__.startswith("transformers."))
    twin = object.__new__(stock)
    vars(twin).update(vars(network))
    mapping = library("transformers.conversion_mapping").get_model_conversion_mapping(twin, add_legacy=False)
    # CLIP's text tower is published under `text_model`. As a part of CLIP, it has that prefix already.
    parts = {name.rpartition(".")[2] for name, _ in network.named_modules()}
    twin._weight_conversions = [c for c in mapping if getattr(c, "prefix_to_remove", None) not in parts]
    if not twin._weight_conversions:
        return state
    return dict(library("transformers.core_model_loading").revert_weight_conversion(twin, state))
