"""The named axes along which a job's ranks lie."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ...utils.errors import UserError
from .world import World


class Mesh(NamedTuple):
    """Ranks count along the last axis first, so those that talk most share a machine."""

    replicate: int = 1  # copies of the weights, whose gradients are averaged
    shard: int = 1  # ranks over which one copy is spread
    sequence: int = 1  # ranks that are given the same samples

    @classmethod
    def of(cls, strategy: str, shard_size: int | str, size: int, local_size: int) -> "Mesh":
        """For the keys of `parallel`, on `size` ranks of which each machine has `local_size`."""
        if strategy != "hsdp":
            shards = size if strategy == "fsdp" else 1
        elif isinstance(shard_size, str):
            shards = local_size if local_size < size else 2 if size % 2 == 0 else size
        elif size % (shards := shard_size):
            raise UserError(f"parallel.shard_size: {shard_size} does not divide the job's {size} ranks")
        return cls(size // shards, shards)

    @property
    def data_size(self) -> int:
        """How many micro-batches the job computes at once."""
        return self.replicate * self.shard

    @property
    def size(self) -> int:
        return self.data_size * self.sequence

    def data_rank(self, rank: int) -> int:
        return rank // self.sequence

    def connect(self, world: World) -> DeviceMesh | None:
        """torch's mesh, with the axes that have several ranks. A collective."""
        axes = {name: length for name, length in self._asdict().items() if length > 1}
        if not axes:
            return None
        grid = torch.arange(self.size).view(*axes.values())
        groups: Any = dist.group.WORLD
        if len(axes) > 1:  # those that `init_device_mesh` makes would have torch's timeout, not the job's
            lines = (grid.movedim(axis, -1).flatten(0, -2).tolist() for axis in range(len(axes)))
            groups = [dist.new_subgroups_by_enumeration(ranks, world.timeout)[0] for ranks in lines]
        return DeviceMesh.from_group(groups, world.device.type, grid, mesh_dim_names=tuple(axes))
