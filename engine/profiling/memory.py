"""Estimates a rank's peak memory from a model on the meta device."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...utils.config.schema import Train
from ...utils.interfaces.components import Model
from ..distributed.blocks import is_kept, repeated_blocks
from ..optim.optimizers import state_share
from ..precision import autocast
from ..setup.assembly import Parts
from ..setup.plan import Stage


class Estimate(NamedTuple):
    """Bytes, by what they hold."""

    device: dict[str, float]
    host: dict[str, float]


def estimate_memory(stage: Stage, parts: Parts, activations: int) -> Estimate:
    shards, size = stage.mesh.shard, stage.mesh.size
    slices = shards if shards > 1 else size  # under DDP too, ranks share out the EMA and a checkpoint
    device = dict.fromkeys(("weights", "gradients", "optimizer state", "EMA"), 0.0)
    saved, passes, whole_copy = 0.0, activations, 0
    for network in parts.networks.values():
        module, is_sharded = network.module, network.is_spread and shards > 1
        weights, trained = (
            _bytes(module.parameters()),
            _bytes(p for p in module.parameters() if p.requires_grad),
        )
        moments = trained * state_share(network.optimizer) if network.optimizer else 0
        average = trained * bool(network.ema_decay)
        device["weights"] += weights / (shards if is_sharded else 1)
        device["gradients"] += trained / shards
        device["optimizer state"] += moments / shards
        device["EMA"] += average / slices
        saved += _bytes(module.state_dict().values()) + moments + average
        passes += _gathered(module) if is_sharded else 0
        whole_copy += weights if is_sharded or (average and size > 1) else 0
    device["frozen encoders"] = sum(_bytes(m.state_dict().values()) for m in parts.encoders.modules.values())
    # The two never exist at the same time.
    if whole_copy > passes and (stage.recipe.preview.every or stage.eval.every):
        device["whole model for previews"] = whole_copy
    else:
        device["activations"] = passes
    return Estimate(device, {"copy of a checkpoint": saved / slices})


def _gathered(model: Model) -> int:
    """What FSDP holds whole: what lies outside the blocks, and two blocks, with gradients and buffers."""
    blocks = [_bytes(block.parameters()) for block in repeated_blocks(model)]
    outside = _bytes(model.parameters()) - sum(blocks)
    return 3 * outside + 5 * max(blocks, default=0)


def activation_bytes(model: Model, inputs: tuple[Any, Any], train: Train) -> int:
    """What a forward pass keeps for the backward pass. It is traced on tensors that have no memory."""
    blocks = repeated_blocks(model)
    kept: dict[nn.Module | None, dict[int, int]] = {owner: {} for owner in (None, *blocks)}
    unrecomputed: dict[int, int] = {}  # the blocks' inputs, and what selective checkpointing keeps
    running: list[nn.Module | None] = [None]
    alive = []  # a freed storage's address could be counted for another

    def record(tensor: Tensor, into: dict[int, int]) -> None:
        storage = tensor.untyped_storage()
        alive.append(storage)
        if storage._cdata not in own:
            into[storage._cdata] = storage.nbytes()

    def enter(block: nn.Module, arguments: Any) -> None:
        running.append(block)
        for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
            record(tensor, unrecomputed)

    def leave(*_: Any) -> None:
        running.pop()

    class Selecting(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = op(*args, **kwargs or {})
            if running[-1] is not None and is_kept(op, args):
                for tensor in filter(torch.is_tensor, tree_leaves(result)):
                    record(tensor, unrecomputed)
            return result

    selecting: Any = Selecting if train.activation_checkpointing == "selective" else nullcontext
    handles = [
        h for b in blocks for h in (b.register_forward_pre_hook(enter), b.register_forward_hook(leave))
    ]
    # Fake CPU tensors, unlike meta ones, follow autocast and choose the fused attention kernel.
    with FakeTensorMode(allow_non_fake_inputs=True):
        state = tree_map_only(Tensor, _fake, dict(model.named_parameters()) | dict(model.named_buffers()))
        own = {tensor.untyped_storage()._cdata for tensor in state.values()}
        saving = torch.autograd.graph.saved_tensors_hooks(lambda t: record(t, kept[running[-1]]), lambda t: t)
        with saving, selecting(), autocast(train.precision, torch.device("cpu")):
            torch.func.functional_call(model, state, *tree_map_only(Tensor, _fake, inputs))
    for handle in handles:
        handle.remove()

    largest = max((sum(kept[block].values()) for block in blocks), default=0)
    if train.activation_checkpointing != "none":
        held = sum((kept[None] | unrecomputed).values()) + largest
    else:
        held = sum({key: size for sizes in kept.values() for key, size in sizes.items()}.values())
    return held + largest // 2  # the backward pass through a block has temporaries of its own


def _fake(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", requires_grad=tensor.requires_grad)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
