"""One view of tensors under every strategy: each rank has a slice of the first dimension, or all of it."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def whole(tensor: Tensor) -> Tensor:
    """The whole tensor. For a sharded one, this is a collective."""
    with torch.no_grad():
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def is_cut_by_rows(tensor: Tensor) -> bool:
    """Whether it is sharded as FSDP shards a parameter."""
    if not isinstance(tensor, DTensor):
        return False
    return tensor.placements[-1].is_shard(0) and all(kind.is_replicate() for kind in tensor.placements[:-1])


def gather_together(shards: Sequence[DTensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """The whole tensors in these types, from one collective."""
    received, sizes = gather_bytes(shards, dtypes)
    parts = (part.clone(memory_format=torch.contiguous_format).flatten() for part in received.split(sizes, 1))
    return [
        part.view(dtype)[: shard.numel()].view(shard.shape)
        for part, shard, dtype in zip(parts, shards, dtypes, strict=True)
    ]


def gather_bytes(shards: Sequence[DTensor], dtypes: Sequence[torch.dtype]) -> tuple[Tensor, list[int]]:
    """That collective. It gives a row of bytes from each rank, and how many of those each tensor takes."""
    mesh = shards[0].device_mesh
    group = mesh.get_group(mesh.ndim - 1)
    sizes = [shard_size(t, group.size()) * dtype.itemsize for t, dtype in zip(shards, dtypes, strict=True)]
    mine = torch.empty(sum(sizes), dtype=torch.uint8, device=shards[0].device)
    for place, shard, dtype in zip(mine.split(sizes), shards, dtypes, strict=True):
        values = local(shard).to(dtype).flatten().view(torch.uint8)
        place[: len(values)] = values
    received = mine.new_empty(group.size() * len(mine))
    dist.all_gather_into_tensor(received, mine, group)
    return received.view(group.size(), -1), sizes


def shard_size(tensor: Tensor, ranks: int) -> int:
    """How many values the largest shard has."""
    return -(-len(tensor) // ranks) * tensor.shape[1:].numel()


def as_sharded(tensor: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """A tensor that every rank holds, seen as FSDP would shard it over `mesh`. Nothing is copied."""
    tensor = tensor.detach()
    if (
        mesh is None
        or mesh.ndim > 1
        or isinstance(tensor, DTensor)
        or tensor.ndim == 0
        or tensor.device.type != mesh.device_type
    ):
        return tensor
    rows = -(-len(tensor) // mesh.size())
    part = tensor[mesh.get_local_rank() * rows :][:rows]
    stride = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(part, mesh, [Shard(0)], shape=tensor.shape, stride=stride)


def beside(value: Tensor, target: Tensor) -> Tensor:
    """A whole tensor that every rank has, made to work with `target`: sharded like it, if shaped like it."""
    if isinstance(value, DTensor) or not isinstance(target, DTensor):
        return value.to(target.device)
    placements = target.placements if value.shape == target.shape else None
    return distribute_tensor(value, target.device_mesh, placements, src_data_rank=None)
