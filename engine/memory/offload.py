"""Keeps frozen blocks, and the inputs that recomputation saves, in host memory between their uses.

What the next block needs is fetched while the present one runs, in the forward and in the backward pass.
Of a model's experts, all blocks live on the host, and only the expert at work keeps some on the device.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from ...utils.interfaces.components import Model
from ...utils.interfaces.twins import as_called_now
from ..distributed.blocks import repeated_blocks
from ..setup.initialise import replace_parameter, source_of
from .frozen import frozen_layers, stored_key, stored_weight
from .link import PIECE, Link, Transfer

ON_HOST = "_weight_is_on_host"  # marks a layer, also in a copy of its network; it is one of these two
STREAMED, KEPT = "fetched for each use", "kept while its expert works"


def blocks_by_expert(network: Model) -> list[list[nn.Module]]:
    """A network without experts is one."""
    members = [set(expert.module.modules()) for expert in network.timestep_experts()]
    blocks = repeated_blocks(network)
    groups = [[block for block in blocks if block in within] for within in members]
    return groups if groups and sum(map(len, groups)) == len(blocks) else [blocks]


def offloadable(network: Model) -> list[list[list[nn.Module]]]:
    """For each expert, the frozen layers of each block that has any."""
    frozen = set(frozen_layers(network))
    return [
        [layers for block in blocks if (layers := [layer for layer in block.modules() if layer in frozen])]
        for blocks in blocks_by_expert(network)
    ]


def spread_evenly(count: int, total: int) -> list[int]:
    """Which blocks are offloaded. The others' work hides their transfers."""
    count = min(count, total)
    return [index * total // count for index in range(count)]


@torch.no_grad()
def move_to_host(network: Model, blocks: int, link: Link) -> None:
    """Load the frozen layers of so many blocks into pinned memory, which is their place from now on."""
    experts, layers = offloadable(network), dict[nn.Module, str]()
    for candidates in experts if blocks else ():
        streamed = spread_evenly(blocks, len(candidates))
        for index in range(len(candidates)) if len(experts) > 1 else streamed:
            layers |= dict.fromkeys(candidates[index], STREAMED if index in streamed else KEPT)
    places = link.host_tensors([stored_weight(layer) for layer in layers])
    for layer, place in zip(layers, places, strict=True):
        key = stored_key(layer)
        value = stored_weight(layer) if (source := source_of(layer, key)) is None else source
        replace_parameter(layer, key, key, place if value.is_meta else place.copy_(value), later=False)
        vars(layer)[ON_HOST] = layers[layer]


def on_host(module: nn.Module) -> set[nn.Parameter]:
    return {stored_weight(layer) for layer in host_layers(module)}


def host_layers(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if ON_HOST in vars(layer)]


@contextmanager
def using(layers: Sequence[nn.Module], weights: Sequence[Any]) -> Iterator[None]:
    """Within this, the layers have these in place of their stored weights."""

    def put(values: Sequence[Any]) -> None:
        for layer, value in zip(layers, values, strict=True):
            layer._parameters[stored_key(layer)] = value

    own = [stored_weight(layer) for layer in layers]
    put(weights)
    try:
        yield
    finally:
        put(own)


def wrap_offloaded(network: Model, activations: bool, link: Link, kept: "Kept") -> None:
    """Recompute each block in the backward pass, with its weights and its input fetched for that."""
    inputs = _Inputs(link) if activations else None
    for blocks in blocks_by_expert(network):
        weights = _Weights(blocks, link, kept)
        for block in blocks:
            block.forward = partial(_run, block.forward, partial(weights.holding, block), inputs)


def _run(
    forward: Callable[..., Any], holding: Any, inputs: "_Inputs | None", /, *args: Any, **named: Any
) -> Any:
    leaves, structure = tree_flatten((args, named))  # checkpointing saves only positional tensors
    direction = itertools.chain([1], itertools.repeat(-1))

    @as_called_now
    def run(*leaves: Any) -> Any:
        args, named = tree_unflatten(leaves, structure)
        with holding(next(direction)):
            return forward(*args, **named)

    if not torch.is_grad_enabled():
        return run(*leaves)
    if inputs is None:
        return checkpoint(run, *leaves, use_reentrant=False)
    # The first tensor is what flows through the blocks. The others, such as the text, are shared by all.
    with inputs.saving(id(next(filter(torch.is_tensor, leaves), None))):
        return checkpoint(run, *leaves, use_reentrant=False)


Fetched = tuple[list[Tensor], Transfer]


class Kept:
    """The blocks on the device of the expert at work. A network shares this with its copies."""

    def __init__(self) -> None:
        self._expert: int | None = None
        self._blocks: dict[int, Fetched] = {}

    def of(self, expert: int) -> dict[int, Fetched]:
        """Those of any other leave."""
        if expert != self._expert:
            self._expert, self._blocks = expert, {}
        return self._blocks


class _Weights:
    """Those of one expert's blocks."""

    def __init__(self, blocks: list[nn.Module], link: Link, kept: Kept) -> None:
        self._blocks = [block for block in blocks if host_layers(block)]
        self._layers, self._link, self._kept = [host_layers(block) for block in self._blocks], link, kept
        self._streamed = [i for i, layers in enumerate(self._layers) if vars(layers[0])[ON_HOST] == STREAMED]
        self._ahead: dict[int, Fetched] = {}
        # Copies of a network share their frozen weights, and so this.
        self._expert = stored_weight(self._layers[0][0]).data_ptr() if self._blocks else 0

    @contextmanager
    def holding(self, block: nn.Module, direction: int) -> Iterator[None]:
        """Within this, the block has its weights on the device."""
        if block not in self._blocks:
            yield
            return
        index, kept = self._blocks.index(block), self._kept.of(self._expert)
        if index in self._streamed:
            fetched, transfer = self._ahead.get(index) or self._fetch(index)
            self._ahead.clear()
            if 0 <= (following := self._streamed.index(index) + direction) < len(self._streamed):
                self._ahead[self._streamed[following]] = self._fetch(self._streamed[following])
        else:
            if not kept:
                kept |= {i: self._fetch(i) for i in range(len(self._blocks)) if i not in self._streamed}
            fetched, transfer = kept[index]
        transfer.wait()
        with using(self._layers[index], fetched):
            yield

    def _fetch(self, index: int) -> Fetched:
        own = [stored_weight(layer) for layer in self._layers[index]]
        fetched = [torch.empty(w.shape, dtype=w.dtype, device=self._link.device) for w in own]
        return fetched, self._link.copy(fetched, own)


class _Inputs:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._latest: Callable[[], _Saved | None] = lambda: None

    def saving(self, identity: int) -> Any:
        """A context in which the tensor of this `id` is saved on the host."""
        return torch.autograd.graph.saved_tensors_hooks(partial(self._save, identity), _restore)

    def _save(self, identity: int, tensor: Tensor) -> Any:
        if id(tensor) != identity:
            return tensor.detach()
        if (earlier := self._latest()) is not None:
            earlier.leave()
        saved = _Saved(tensor.detach(), self._latest, self._link)
        self._latest = weakref.ref(saved)
        return saved


def _restore(saved: Any) -> Tensor:
    return saved.take() if isinstance(saved, _Saved) else saved


class _Saved:
    """One block's input. It leaves the device when the next block begins, so the last one never does."""

    def __init__(self, tensor: Tensor, earlier: Callable[[], "_Saved | None"], link: Link) -> None:
        self._earlier, self._link = earlier, link
        self._layout = torch.empty_like(tensor, device="meta")  # dense, and with the same order in memory
        is_dense = tensor.stride() == self._layout.stride()
        self._tensor: Tensor | None = tensor if is_dense else self._empty().copy_(tensor)
        pieces = _pieces(self._tensor)
        self._host = [link.host_bytes(len(piece)) for piece in pieces]
        self._transfer = link.copy(self._host, pieces)

    def leave(self) -> None:
        self._transfer.wait()
        self._tensor = None

    def fetch(self) -> Tensor:
        if self._tensor is None:
            self._tensor = self._empty()
            self._transfer = self._link.copy(_pieces(self._tensor), self._host)
        return self._tensor

    def take(self) -> Tensor:
        tensor = self.fetch()
        if (earlier := self._earlier()) is not None:
            earlier.fetch()
        self.leave()
        return tensor

    def _empty(self) -> Tensor:
        shape, strides = self._layout.shape, self._layout.stride()
        return torch.empty_strided(shape, strides, dtype=self._layout.dtype, device=self._link.device)


def _pieces(dense: Tensor) -> list[Tensor]:
    return list(dense.as_strided([dense.numel()], [1]).view(torch.uint8).split(PIECE))
