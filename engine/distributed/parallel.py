"""DDP, FSDP and hybrid sharding behind one interface, with the same optimisation under all three.

A task's whole loss runs as the forward pass of one root that holds its networks. So the loss may call
them, and their parts, in any way.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from ...utils.config.specs import promises
from ...utils.errors import UserError
from ..memory.offload import on_host
from ..precision import DTYPES
from ..setup.lora import trained_whole
from ..setup.networks import Network
from ..setup.placing import arriving, place
from .blocks import repeated_blocks
from .lockstep import Lockstep, zero_of
from .mesh import Mesh
from .rounding import gather_rounded, rounded_slots
from .sequence.group import SequenceGroup
from .sequence.splitter import Splitter
from .world import World

log = logging.getLogger(__name__)


class Parallel:
    """Puts networks on their device and spreads them over the ranks. Build the optimizers after this."""

    def __init__(
        self,
        networks: Mapping[str, Network],
        mesh: Mesh,
        world: World,
        seed: int,
        task_class: type,
        precision: str = "fp32",
        splitter: Splitter | None = None,
    ) -> None:
        """`splitter` has wrapped the networks, if the mesh has a sequence axis."""
        self.networks, self.mesh, self.world = networks, mesh, world
        self.splitter = splitter or Splitter(SequenceGroup())
        self.device_mesh = mesh.connect(world)
        trained = [network.module.train() for network in networks.values() if network.is_trained]
        sharded = [network for network in networks.values() if network.is_spread and mesh.shards > 1]
        for network in networks.values():
            if network not in sharded:
                place(network.module, world.device, seed, network.copied)
            if network.is_trained and not any(p.requires_grad for p in network.module.parameters()):
                raise UserError(
                    f"{network.name}: {type(network.module).__name__} has no trainable parameters"
                )

        self._root: Any = _Root([network.module for network in sharded] or trained)
        self._lockstep: Lockstep | None = None
        if sharded:
            kinds = task_class, *map(type, self._root.children())
            is_regular = all(promises(kind, "fixed_calls") for kind in kinds)
            # Over a frozen base, the first block's input has a gradient only on ranks that got a condition.
            is_regular &= not any(trained_whole(network.module) for network in sharded)
            # A task of several networks may leave the choice of an expert to each rank's timesteps.
            is_regular &= len(networks) == 1 or not any(n.module.timestep_experts() for n in sharded)
            self._shard(sharded, seed, is_regular, DTYPES[precision])
        elif world.size > 1:
            self._root = _replicate(self._root)
        # A batch may meet only frozen weights, and its loss must still have a gradient.
        self._may_miss = len(networks) > 1 or not all(p.requires_grad for p in self._root.parameters())
        self._buffers = [
            (module, name)
            for module, stored in ((module, module.state_dict().keys()) for module in trained)
            for name, _ in module.named_buffers()
            if name in stored
        ]

    def _shard(self, networks: list[Network], seed: int, is_regular: bool, dtype: torch.dtype) -> None:
        assert self.device_mesh is not None
        self._lockstep = Lockstep(self.world, is_regular)
        for network in networks:
            module = network.module
            kind = type(module).__name__
            if scalars := [name for name, parameter in module.named_parameters() if parameter.ndim == 0]:
                raise UserError(f"parallel.strategy: cannot shard {kind}.{scalars[0]}; give it the shape [1]")
            blocks = _untied(repeated_blocks(module), module)
            if not blocks and network is networks[0]:
                log.warning(
                    "%s has no repeated_blocks() with weights of their own, so it is gathered whole", kind
                )
            rounded = rounded_slots(module) if dtype != torch.float32 else {}
            for part in arriving(module, seed, network.copied):  # only one block is whole at any time
                if part in blocks:
                    self._lockstep.shard(part, self.device_mesh)
                    gather_rounded(part, rounded.get(part, ()), dtype)
            module.forward = partial(self._root.gathered, module.forward)
        fully_shard(self._root, mesh=self.device_mesh, ignored_params=on_host(self._root))

    def buffers(self) -> list[Tensor]:
        """The buffers that checkpoints keep, such as running statistics. They are never sharded."""
        return [module.get_buffer(name).detach() for module, name in self._buffers]

    def passes(self, forward: Callable[[], Tensor], factor: float, last: bool) -> None:
        """Add the gradients of `factor * forward()`. Replicas exchange them in an update's `last` passes."""

        def tied() -> Tensor:
            if self._lockstep:
                return self._lockstep.run(forward, self._root, last)
            loss = forward()
            is_missed = self._may_miss and not loss.requires_grad
            return loss + zero_of(self._root.parameters()) if is_missed else loss

        if isinstance(self._root, FSDPModule):
            self._root.set_requires_all_reduce(last)
        holding = isinstance(self._root, DistributedDataParallel) and not last
        with self.splitter.active(), self._root.no_sync() if holding else nullcontext():
            (self._root(tied) * factor).backward()

    @property
    def can_stand_in(self) -> bool:
        """Whether there are other ranks, which need nothing of this one before its backward pass."""
        return isinstance(self._root, DistributedDataParallel) and self.mesh.sequence == 1

    def stand_in(self) -> Tensor:
        """NaN in place of a loss that failed. Its backward pass makes the exchanges that the others await."""
        return zero_of(self._root.parameters()) + torch.nan

    def reshard(self) -> None:
        """Give up the weights that a failed pass left gathered. No collective."""
        if self.mesh.shards > 1:
            self._root.state_dict()  # it reshards first. FSDP's own `reshard` skips a pass that is running

    def clear(self, parameters: list[nn.Parameter]) -> None:
        """Drop these parameters' gradients."""
        if not isinstance(self._root, DistributedDataParallel):
            for parameter in parameters:
                parameter.grad = None
        elif views := [parameter.grad for parameter in parameters if parameter.grad is not None]:
            torch._foreach_zero_(views)  # they are views of DDP's buckets, and stay so


class _Root(nn.Module):
    """It is no `ModuleList`, which older versions of torch refuse to shard."""

    _is_running = False

    def __init__(self, networks: Iterable[nn.Module]) -> None:
        super().__init__()
        for index, network in enumerate(networks):
            self.add_module(str(index), network)

    def forward(self, action: Callable[[], Any]) -> Any:
        self._is_running = True
        try:
            return action()
        finally:
            self._is_running = False

    def gathered(self: Any, forward: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """A sharded network's forward pass, which a hook may also call outside the loss."""
        if self._is_running:
            return forward(*arguments, **named)
        output = self(partial(forward, *arguments, **named))
        self.reshard()
        return output


def _replicate(module: nn.Module) -> DistributedDataParallel:
    """DDP whose first update rounds exactly like every later one, which a resumed run depends on."""
    # Each rank has loaded a LoRA's base by itself, in any type and on any device. Checkpoints omit it.
    stored, parameters = module.state_dict().keys(), module.named_parameters()
    base = [name for name, parameter in parameters if not parameter.requires_grad and name not in stored]
    vars(module)["_ddp_params_and_buffers_to_ignore"] = base
    # Searching for unused parameters also keeps the buckets from being rearranged after that update.
    wrapped = DistributedDataParallel(module, find_unused_parameters=True, gradient_as_bucket_view=True)
    # Without a hook, the first update multiplies by 1 / ranks and the later ones divide by ranks.
    wrapped.register_comm_hook(None, allreduce_hook)
    wrapped.broadcast_buffers = False  # the update does that, under every strategy
    return wrapped


def _untied(blocks: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """The blocks that share no parameter with the rest. FSDP has to gather the others with the root."""

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in blocks if all(everywhere[p] == count for p, count in uses(block).items())]
