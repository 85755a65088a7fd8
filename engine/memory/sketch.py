"""Copies of a run's modules that have no memory, and what they would need under each setting."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...utils.config import Config
from ...utils.config.schema import Train
from ...utils.interfaces.components import Model
from ..distributed.blocks import repeated_blocks
from ..distributed.rounding import rounded_slots
from ..distributed.sequence.group import SequenceGroup
from ..distributed.sequence.splitter import Splitter
from ..optim.param_groups import freeze_unrated
from ..precision import DTYPES
from ..setup.copying import copy_as, without_memory
from ..setup.lora import add_adapters
from ..setup.networks import Network
from ..setup.twins import fill_twin
from .frozen import narrow, stored_weight
from .offload import offloadable, spread_evenly
from .repeats import skip_repeats
from .savings import Savings
from .tracing import CPU, Trace, TracedLink, tensors_in

META = torch.device("meta")


class Usage(NamedTuple):
    """Bytes."""

    device: int = 0
    host: int = 0


class Sketch:
    """A network as it will be trained, before it has been given its adapters or its weights."""

    def __init__(self, network: Network, task: object, lora: Config | None, is_frozen: bool) -> None:
        self.network, self.is_frozen = network, is_frozen
        self._copy = partial(copy_as, task=task)
        plain: Model = self._copy(network.module, without_memory)
        with META:
            if is_frozen:
                plain.requires_grad_(False)
            if lora:
                add_adapters(plain, lora, 0)
        if network.optimizer and (lora or not is_frozen):
            freeze_unrated(plain, network.optimizer.lr_factors)
        self._stored = {"fp32": plain}

    def fill(self, model: "Sketch", lora: Config) -> None:
        """Give a twin its parts."""
        fill_twin(self._stored["fp32"], model.stored_as("fp32"), lora, self.network.is_trained)

    def stored_as(self, kind: str) -> Model:
        """The network on the meta device, under this `train.frozen_dtype`."""
        kind = kind if self.is_frozen else "fp32"
        if kind not in self._stored:
            self._stored[kind] = self._copy(self._stored["fp32"], without_memory)
            narrow(self._stored[kind], kind, META)
        return self._stored[kind]

    def block_sizes(self, kind: str) -> list[list[int]]:
        """For each expert, the bytes that offloading takes from each block."""
        experts = offloadable(self.stored_as(kind)) if self.is_frozen else []
        return [[total_bytes(map(stored_weight, layers)) for layers in blocks] for blocks in experts]

    def passes(
        self,
        train: Train,
        inputs: Any,
        on_cuda: bool,
        degree: int,
        calls: int,
        *,
        backward: bool,
        **sharing: bool,
    ) -> Usage:
        """What so many calls hold together beside the weights, on each of `degree` ranks that split them.

        With `sharded`, blocks compute in half precision. With `drop_gradients`, those do not count.
        """
        trace, source = Trace(train.precision, on_cuda), self.stored_as(train.frozen_dtype)
        slots = rounded_slots(source).values() if sharing.get("sharded") else ()
        rounded = {layer._parameters[name] for within in slots for layer, name in within}
        module: Model = self._copy(
            source, lambda t: trace.fake(t, DTYPES[train.precision] if t in rounded else None)
        )
        (splitter := Splitter(SequenceGroup(degree))).wrap(module)
        for part in (*repeated_blocks(module), *module.tokenwise_layers()):
            part.forward = trace.on_device(part.forward)
        plain = train.model_copy(update={"compile": False, "offload_blocks": 0})
        savings = Savings(plain, CPU, TracedLink(trace.tally))
        savings.wrap(module.train()) if backward else savings.wrap_for_inference(module.eval())
        earlier_calls = skip_repeats(repeated_blocks(module), trace.tally)
        for parameter in module.parameters() if sharing.get("drop_gradients") else ():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        with trace.counting(), splitter.active(), torch.set_grad_enabled(backward):
            losses = []
            for _ in range(calls):
                earlier_calls.clear()
                outputs = [t for t in tensors_in(trace.call(module, *inputs)) if t.requires_grad]
                losses += [output.float().square().mean() for output in outputs]
                del outputs
            torch.autograd.backward(losses)
        return Usage(trace.tally.peak, trace.tally.host)


class Offloaded(NamedTuple):
    """Bytes of blocks."""

    on_host: int = 0
    kept: int = 0  # of those, what the expert at work has on the device too
    fetched: int = 0  # the two that visit at a time


def offloaded(experts: list[list[int]], blocks: int) -> Offloaded:
    """For blocks of these sizes, of which each expert streams so many."""
    streamed = [sorted(sizes[index] for index in spread_evenly(blocks, len(sizes))) for sizes in experts]
    fetched = max((sum(sizes[-2:]) for sizes in streamed), default=0)
    if len(experts) < 2:
        return Offloaded(sum(map(sum, streamed)), 0, fetched)
    kept = max(sum(sizes) - sum(chosen) for sizes, chosen in zip(experts, streamed, strict=True))
    return Offloaded(sum(map(sum, experts)), kept, fetched)


def coding_bytes(auto_encoder: Any, train: Train, on_cuda: bool, shape: tuple[int, ...], decode: bool) -> int:
    """What it holds beside its weights, to encode or decode `(batch, frames, height, width)` pixels."""
    batch, frames, height, width = shape
    step: int = auto_encoder.temporal_compression

    tile, most = train.tile_size if isinstance(train.tile_size, int) else None, auto_encoder.most_frames
    one = 1, min(frames, most or frames), min(height, tile or height), min(width, tile or width)
    if one[1:] != shape[1:]:  # one piece's work, beside the whole clip as it is given, in pieces, and joined
        whole = (4 if decode else 1) * 3 * 4 * math.prod(shape)
        return whole + coding_bytes(auto_encoder, train, on_cuda, one, decode)

    def traced(batch: int, frames: int) -> int:
        trace = Trace(train.precision, on_cuda)
        module = copy_as(auto_encoder, trace.fake)
        scale = module.spatial_compression
        latents = module.latent_channels, 1 + (frames - 1) // step, height // scale, width // scale
        given = torch.empty(batch, *(latents if decode else (3, frames, height, width)), device=META)
        with trace.counting(), torch.no_grad():
            trace.call(module.decode if decode else module.encode, [given], {})
        return trace.tally.peak

    # It takes a few clips or frames at a time, or all at once, and either way its need is linear in them.
    if auto_encoder.per_frame:
        return _extrapolated(partial(traced, 1), batch * frames, auto_encoder.chunk_size)
    return _extrapolated(
        lambda clips: _extrapolated(lambda later: traced(clips, 1 + later), frames - 1, step), batch, 1
    )


def _extrapolated(need: Callable[[int], int], count: int, unit: int) -> int:
    """A trace takes as many steps as the real work, so a large count is not traced."""
    if count <= 5 * unit:
        return need(count)
    few, more = need(2 * unit), need(3 * unit)
    return few + max(0, more - few) * (count - 2 * unit) // unit


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
