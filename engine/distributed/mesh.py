"""The named axes along which a job's ranks lie."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ...utils.config import Config
from ...utils.errors import UserError
from .world import World


class Mesh(NamedTuple):
    """Ranks count along the last axis first, so those that talk most share a machine."""

    replicate: int = 1  # copies of the weights, whose gradients are averaged
    shard: int = 1  # ranks over which one copy is spread
    sequence: int = 1  # ranks that are given the same samples, and split their tokens
    sequence_shards: int = 1  # over how many of those a copy is spread too

    @classmethod
    def of(cls, parallel: Config, size: int, local_size: int) -> "Mesh":
        """For that section of a config, on `size` ranks of which each machine has `local_size`.

        A `sequence` that does not divide them is refused later, when the model can say which degrees work.
        """
        strategy, shard_size, sequence = parallel.strategy, parallel.shard_size, parallel.sequence
        if strategy != "hsdp":
            shards = size if strategy == "fsdp" else 1
        elif isinstance(shard_size, str):
            shards = local_size if local_size < size else 2 if size % 2 == 0 else size
        elif size % (shards := shard_size):
            raise UserError(f"parallel.shard_size: {shard_size} does not divide the job's {size} ranks")
        return cls(size // shards, shards).split(1 if sequence == "auto" else math.gcd(sequence, size))

    def split(self, degree: int) -> "Mesh":
        """The same ranks in sequence groups of this size. Their weights are spread as before."""
        within = math.gcd(self.shards, degree)
        shard = self.shards // within
        return Mesh(self.size // (shard * degree), shard, degree, within)

    @property
    def shards(self) -> int:
        """How many ranks hold one copy of the weights between them."""
        return self.shard * self.sequence_shards

    @property
    def data_size(self) -> int:
        """How many micro-batches the job computes at once."""
        return self.replicate * self.shard

    @property
    def size(self) -> int:
        return self.data_size * self.sequence

    def data_rank(self, rank: int) -> int:
        return rank // self.sequence

    def describe(self) -> str:
        axes = f"replicate {self.replicate} x shard {self.shard} x sequence {self.sequence}"
        return axes + f", with the weights in {self.shards} shards" * (self.sequence_shards > 1)

    def connect(self, world: World) -> DeviceMesh | None:
        """torch's mesh for the weights, with the axes that have several ranks. A collective."""
        lengths = {"replicate": self.size // self.shards, "shard": self.shards}
        axes = {name: length for name, length in lengths.items() if length > 1}
        if not axes:
            return None
        grid = torch.arange(self.size).view(*axes.values())
        groups: Any = dist.group.WORLD
        if len(axes) > 1:  # those that `init_device_mesh` makes would have torch's timeout, not the job's
            lines = (grid.movedim(axis, -1).flatten(0, -2).tolist() for axis in range(len(axes)))
            groups = [dist.new_subgroups_by_enumeration(ranks, world.timeout)[0] for ranks in lines]
        return DeviceMesh.from_group(groups, world.device.type, grid, mesh_dim_names=tuple(axes))
