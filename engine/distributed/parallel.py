"""DDP, FSDP and hybrid sharding behind one interface, with the same optimisation under all three."""

import copy
import io
import logging
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from ...utils.config import Config
from ...utils.errors import UserError
from ..setup.initialise import materialise
from .blocks import repeated_blocks, wrap_blocks
from .shards import local, whole
from .world import World

log = logging.getLogger(__name__)

_UNCOPYABLE = (io.IOBase, ModuleType, type(threading.Lock()), type(threading.RLock()))


def shard_count(parallel: Config, size: int, local_size: int) -> int:
    """Over how many ranks one copy of the model is spread."""
    if parallel.strategy != "hsdp":
        return size if parallel.strategy == "fsdp" else 1
    if parallel.shard_size == "auto":
        return local_size if local_size < size else 2 if size % 2 == 0 else size
    if size % parallel.shard_size:
        raise UserError(f"parallel.shard_size: {parallel.shard_size} does not divide the job's {size} ranks")
    return int(parallel.shard_size)


class ParallelModel:
    """Puts a model on its device and spreads it over the ranks. Build the optimizer after this."""

    def __init__(self, module: nn.Module, cfg: Config, world: World, fixed_shapes: bool = False) -> None:
        """`fixed_shapes` says that a bucket's batches all have one shape, which compiling can rely on."""
        self.module = self.wrapped = module
        self._device = world.device
        self._skeleton = _copy_with(module, {n: t.to("meta") for n, t in _tensors(module).items()}).eval()
        wrap_blocks(module, cfg, fixed_shapes)

        shards = shard_count(cfg.parallel, world.size, world.local_size)
        self.replicas = world.size // shards  # how many ranks hold each gradient value
        self.mesh = init_device_mesh(world.device.type, (world.size,)) if world.size > 1 else None
        if shards > 1:
            self._shard(self._shard_mesh(shards, timedelta(seconds=cfg.parallel.timeout)), cfg.seed)
        else:
            materialise(module, "", cfg.seed)
            module.to(world.device)
        self.parameters = [p for p in module.parameters() if p.requires_grad]
        if not self.parameters:
            raise UserError(f"model: {type(module).__name__} has no trainable parameters")
        if shards == 1 and len(self.parameters) < len(list(module.parameters())):
            # A batch may meet only frozen parameters, and its loss must still have a gradient.
            module.register_forward_hook(partial(_use_all_parameters, list(module.modules())))
        if shards == 1 and world.size > 1:
            self.wrapped = _replicate(module)
        module.train()
        stored = module.state_dict().keys()
        self._buffer_names = [name for name, _ in module.named_buffers() if name in stored]

    def _shard_mesh(self, shards: int, timeout: timedelta) -> DeviceMesh | None:
        if self.replicas == 1:
            return self.mesh
        # The groups that `init_device_mesh` makes would have torch's timeout, and not the job's.
        grid = torch.arange(self.replicas * shards).view(self.replicas, shards)
        groups: Any = [dist.new_subgroups_by_enumeration(g.tolist(), timeout)[0] for g in (grid.T, grid)]
        return DeviceMesh.from_group(groups, self._device.type, grid, mesh_dim_names=("copy", "shard"))

    def _shard(self, mesh: DeviceMesh | None, seed: int) -> None:
        kind = type(self.module).__name__
        if scalars := [name for name, parameter in self.module.named_parameters() if parameter.ndim == 0]:
            raise UserError(f"parallel.strategy: cannot shard {kind}.{scalars[0]}; give it the shape [1]")
        blocks = _untied(repeated_blocks(self.module), self.module)
        if not blocks:
            log.warning(
                "%s has no repeated_blocks() with weights of their own, so it is gathered whole", kind
            )
        names = {module: name for name, module in self.module.named_modules()}
        taken: set[nn.Module] = set()
        for unit in [*blocks, self.module]:  # only one block is whole at any time
            materialise(unit, names[unit], seed)
            owners = [module for module in unit.modules() if module not in taken]
            taken.update(owners)
            unit.register_forward_hook(partial(_use_all_parameters, owners))
            fully_shard(unit, mesh=mesh)

    def buffers(self) -> list[Tensor]:
        """The buffers that checkpoints keep, such as running statistics. They are never sharded."""
        return [self.module.get_buffer(name).detach() for name in self._buffer_names]

    def reducing(self, last: bool) -> AbstractContextManager[Any]:
        """Wraps a micro-batch's passes. Replicas exchange gradients only in an update's `last` one."""
        if isinstance(self.wrapped, FSDPModule):
            self.wrapped.set_requires_all_reduce(last)
        elif isinstance(self.wrapped, DistributedDataParallel) and not last:
            return self.wrapped.no_sync()
        return nullcontext()

    def gradients(self) -> list[Tensor]:
        """This rank's part of each gradient. A parameter that no batch used gets zeros."""
        gradients = []
        for parameter in self.parameters:
            if (gradient := parameter.grad) is None:
                gradient = parameter.grad = torch.zeros_like(parameter)
            gradients.append(gradient if type(gradient) is Tensor else local(gradient))
        return gradients

    def clear_gradients(self) -> None:
        if isinstance(self.wrapped, DistributedDataParallel):
            torch._foreach_zero_(self.gradients())  # they are views of DDP's buckets, and stay so
        else:
            for parameter in self.parameters:
                parameter.grad = None

    @contextmanager
    def inference_copy(self, replacements: Mapping[str, Tensor]) -> Iterator[nn.Module]:
        """A whole, unwrapped model in eval mode, with `replacements` for some weights. All ranks enter.

        It needs no collectives, so ranks may do unequal work, and the trained weights are never swapped.
        """
        tensors = {
            name: whole(replacements.get(name, tensor)).to(tensor.dtype)
            for name, tensor in _tensors(self.module).items()
        }
        tensors |= {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        with torch.no_grad():
            yield _copy_with(self._skeleton, tensors)


def _replicate(module: nn.Module) -> DistributedDataParallel:
    """DDP whose first update rounds exactly like every later one, which a resumed run depends on."""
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


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _copy_with(module: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """A copy of `module`'s structure around the given tensors. Tied weights stay tied."""
    memo: dict[int, Any] = {
        id(old): nn.Parameter(tensors[name], False) if isinstance(old, nn.Parameter) else tensors[name]
        for name, old in _tensors(module).items()
    }
    for value in (value for part in module.modules() for value in vars(part).values()):
        if isinstance(value, Tensor) and not value.is_leaf:  # as `weight_norm` leaves behind
            memo[id(value)] = value.detach()
        elif isinstance(value, _UNCOPYABLE):
            memo[id(value)] = value
    return copy.deepcopy(module, memo)


class _Zero(torch.autograd.Function):
    """A zero that depends on the parameters, and gives each of them a zero gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.layouts = [(p.shape, p.dtype) for p in parameters]
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        zeros = {dtype: gradient.new_zeros((), dtype=dtype) for dtype in {dtype for _, dtype in ctx.layouts}}
        return tuple(zeros[dtype].expand(shape) for shape, dtype in ctx.layouts)


def _use_all_parameters(owners: list[nn.Module], unit: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP reduces only the gradients that exist, so image and video ranks would send unequal buffers."""
    parameters = [p for owner in owners for p in owner.parameters(recurse=False) if p.requires_grad]
    if not parameters or not torch.is_grad_enabled():
        return output
    zero = _Zero.apply(*parameters)
    return tree_map_only(Tensor, lambda t: t + zero.to(t.dtype) if t.is_floating_point() else t, output)
