"""The ranks that share a micro-batch, and the two ways in which they talk."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..mesh import Mesh
from ..world import World

T = TypeVar("T")


@dataclass(frozen=True)
class SequenceGroup:
    """Without `processes` it only gives tensors of the right shapes, which is enough for an estimate."""

    size: int = 1
    rank: int = 0  # within the group
    processes: Any = None

    @classmethod
    def connect(cls, mesh: Mesh, world: World) -> Self:
        """This rank's. A collective."""
        if mesh.sequence == 1:
            return cls()
        processes, _ = dist.new_subgroups(mesh.sequence, timeout=world.timeout)
        return cls(mesh.sequence, world.rank % mesh.sequence, processes)

    def exchange(self, parts: Tensor) -> Tensor:
        """An all-to-all of `[size, ...]`: row i goes to rank i, and row i of the result came from there."""
        received: Tensor = _Exchange.apply(parts.contiguous(), self.processes)
        return received

    def broadcast(self, value: T, source: int, device: torch.device) -> T:
        """The value of the group's rank `source`. Its tensors on an accelerator never visit the host."""

        def stub(tensor: Tensor) -> Tensor:
            return tensor if tensor.is_cpu else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        def place(tensor: Tensor) -> Tensor:
            """The source's get the layout of the others', or it would round otherwise than they do."""
            if tensor.is_meta:
                return torch.empty_like(tensor, device=device)
            return tensor if tensor.is_cpu else tensor.contiguous()

        is_source = self.rank == source
        box = [tree_map_only(Tensor, stub, value) if is_source else None]
        dist.broadcast_object_list(box, group=self.processes, group_src=source)
        value = tree_map_only(Tensor, place, value if is_source else box[0])
        for leaf in tree_leaves(value):
            if isinstance(leaf, Tensor) and not leaf.is_cpu:
                dist.broadcast(leaf, group=self.processes, group_src=source)
        return value


class _Exchange(torch.autograd.Function):
    """It transposes ranks and rows, so its gradient is the same exchange."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, processes: Any) -> Tensor:
        ctx.processes = processes
        return _all_to_all(parts, processes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient.contiguous(), ctx.processes), None


def _all_to_all(parts: Tensor, processes: Any) -> Tensor:
    received = torch.empty_like(parts)
    if processes is not None:
        dist.all_to_all_single(received, parts, group=processes)
    return received
