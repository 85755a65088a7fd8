"""Copies of networks for previews, evaluation and hooks, so that the trained weights are never swapped.

A copy shares each tensor that the rank has whole, such as a LoRA's base.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...utils.interfaces.base import attributes
from ...utils.interfaces.components import Model
from ..setup.copying import copy_as, without_memory
from .blocks import repeated_blocks
from .rounding import rounded_names
from .shards import whole
from .streaming import Block, Stream, Weight

Replacements = Mapping[str, Mapping[str, Tensor]]  # by network, some of its parameters


class Copies:
    """Make this before the networks are wrapped or sharded, as it keeps their plain structure."""

    def __init__(self, task: Any, modules: Mapping[str, Model], prepare: Callable[[Model], None]) -> None:
        """`prepare` is applied to each copy, and may wrap the `forward` of its blocks."""
        self._task, self._modules, self._prepare = task, modules, prepare
        self._rounded = {name: rounded_names(module) for name, module in modules.items()}
        self._skeletons = {
            name: copy_as(module, without_memory, task).eval() for name, module in modules.items()
        }

    def whole(self, name: str, replacements: Replacements) -> nn.Module:
        """One network in eval mode, which a rank can use alone. A collective."""
        if name not in self._modules:
            return self._task.model  # type: ignore[no-any-return]  # it is frozen and whole
        return self._copy(name, replacements, ())

    @contextmanager
    def in_task(self, replacements: Replacements) -> Iterator[nn.Module]:
        """Within this, the task's attributes lead to copies of all its networks. It gives the model's.

        A collective. Only what lies outside their blocks is whole throughout.
        """
        copies: dict[nn.Module, nn.Module] = {}
        stream = Stream()
        for name, module in self._modules.items():
            parts = dict(self._streamed(name, replacements, stream).named_modules())
            copies |= {part: parts[path] for path, part in module.named_modules() if path in parts}
        model, held = self._task.model, attributes(self._task)
        before = {
            key: value
            for key, value in held.items()
            if any(isinstance(leaf, nn.Module) and leaf in copies for leaf in tree_leaves(value))
        }
        held.update(tree_map_only(nn.Module, lambda part: copies.get(part, part), before))
        try:
            with torch.no_grad(), stream.running():
                yield copies.get(model, model)
        finally:
            held.update(before)

    def _streamed(self, name: str, replacements: Replacements, stream: Stream) -> nn.Module:
        trained, owned = dict(self._modules[name].named_parameters()), block_parameters(self._skeletons[name])
        network = self._copy(name, replacements, {key for keys in owned.values() for key in keys})
        trains_sharded = any(isinstance(p, DTensor) for p in trained.values())
        rounded = self._rounded[name] if trains_sharded else ()  # a block meets the types that it trains with
        parameters, blocks = dict(network.named_parameters()), []
        for block, keys in zip(repeated_blocks(network), owned.values(), strict=True):
            if sharded := [key for key in keys if isinstance(parameters[key], DTensor)]:
                weights = [Weight(parameters[key], trained[key].dtype, key in rounded) for key in sharded]
                blocks.append(Block(block, weights))
        stream.add(network, blocks, trains_sharded)
        return network

    def _copy(self, name: str, replacements: Replacements, ungathered: Collection[str]) -> Model:
        module, new = self._modules[name], replacements.get(name, {})
        tensors = {key: buffer.clone() for key, buffer in module.named_buffers()}
        for key, parameter in module.named_parameters():
            value = new.get(key, parameter)
            stays = key in ungathered and isinstance(value, DTensor)
            tensors[key] = value.detach() if stays else whole(value).to(parameter.dtype)
        skeleton = self._skeletons[name]
        keys = {t: key for key, t in (*skeleton.named_parameters(), *skeleton.named_buffers())}
        network: Model = copy_as(skeleton, lambda t: tensors[keys[t]], self._task)
        self._prepare(network)
        return network


def block_parameters(model: Model) -> dict[nn.Module, list[str]]:
    """For each block, the names in `model` of the parameters that nothing else uses."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere, names = uses(model), {parameter: name for name, parameter in model.named_parameters()}
    return {
        block: [names[p] for p, count in uses(block).items() if everywhere[p] == count]
        for block in repeated_blocks(model)
    }
