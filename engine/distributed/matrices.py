"""Work that needs whole matrices, shared among ranks that may each hold only some of their rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .shards import local

ROUND = 2**25  # the most values that a rank works on at a time, unless one matrix has more

#: From `[matrices, rows, columns]` to the same shape and type. It may overwrite its input.
Function = Callable[[Tensor], Tensor]
Round = list[list[Tensor]]  # the matrices of each rank


class Layout(NamedTuple):
    """A rank's number is `replica * shards + shard`."""

    replicas: int = 1
    shards: int = 1

    @classmethod
    def of(cls, mesh: DeviceMesh | None) -> "Layout":
        lengths = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True)) if mesh else {}
        return cls(lengths.get("replicate", 1), lengths.get("shard", 1))


class SharedMatrices:
    """Parameters as matrices: a row for each index of the first dimension. Each is one rank's to work on.

    An optimizer is offered the hidden ones, and asks `parameter in hidden_matrices`.
    """

    def __init__(
        self, parameters: Iterable[Tensor], mesh: DeviceMesh | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        """`dtype` is that in which they travel and are worked on."""
        self._parameters, self._mesh, self._dtype = dict.fromkeys(parameters), mesh, dtype
        self._layout = Layout.of(mesh)
        self._replica, self._shard = divmod(mesh.get_rank() if mesh else 0, self._layout.shards)
        self._rounds = share_out(list(self._parameters), mesh.size() if mesh else 1)
        #: The parameters that `transform` takes at a time. Given one list a call, it needs the least memory.
        self.batches = [_joined(owned) for owned in self._rounds]

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._parameters

    @torch.no_grad()
    def transform(self, function: Function, tensors: Mapping[Tensor, Tensor]) -> None:
        """Overwrite each tensor with `function` of the whole of it. A collective, the same on all ranks.

        A tensor has the shape and the sharding of the parameter that is its key.
        """
        for everything in self._rounds:
            owned = [[parameter for parameter in own if parameter in tensors] for own in everything]
            if parts := {parameter: local(tensors[parameter]) for parameter in _joined(owned)}:
                self._transform_round(function, owned, parts)

    def _transform_round(self, function: Function, owned: Round, parts: Mapping[Tensor, Tensor]) -> None:
        replicas, shards = self._layout
        teams = [_joined(owned[replica * shards :][:shards]) for replica in range(replicas)]
        team = owned[self._replica * shards :][:shards]
        mine, ours = team[self._shard], [parts[parameter] for parameter in teams[self._replica]]
        empty = next(iter(parts.values())).new_empty(0, dtype=self._dtype)
        if shards == 1:
            _apply(function, ours, self._dtype)
        else:
            # A rank has rows of every matrix. It trades them for all rows of its own, and then back.
            held = [sum(parts[parameter].numel() for parameter in own) for own in team]
            wholes = [empty.new_empty(parameter.shape) for parameter in mine]
            rows = [[_rows(whole, shard, shards) for whole in wholes] for shard in range(shards)]
            needed = [sum(piece.numel() for piece in pieces) for pieces in rows]
            _unpack(self._trade(_packed(ours, empty, sum(held)), held, needed), _joined(rows))
            _apply(function, wholes, self._dtype)
            _unpack(self._trade(_packed(_joined(rows), empty, sum(needed)), needed, held), ours)
        if replicas > 1:
            assert self._mesh
            results = [[parts[parameter] for parameter in parameters] for parameters in teams]
            most = max(1, *(sum(part.numel() for part in found) for found in results))
            received = empty.new_empty(replicas * most)
            dist.all_gather_into_tensor(
                received, _packed(ours, empty, most), self._mesh.get_group("replicate")
            )
            for values, found in zip(received.chunk(replicas), results, strict=True):
                _unpack(values, found)

    def _trade(self, values: Tensor, sent: list[int], expected: list[int]) -> Tensor:
        """Send so many values to each shard of this replica, and receive so many from each."""
        assert self._mesh
        received = values.new_empty(sum(expected))
        dist.all_to_all_single(received, values, expected, sent, self._mesh.get_group("shard"))
        return received


def share_out(matrices: Sequence[Tensor], ranks: int) -> list[Round]:
    """The dearest first, each to the rank with the least work, until that one's round is full."""
    rounds: list[Round] = []
    work, values = [0] * ranks, [0] * ranks
    for matrix in sorted(matrices, key=lambda matrix: (-cost(matrix), len(matrix))):
        rank = work.index(min(work))
        if not rounds or (values[rank] and values[rank] + matrix.numel() > ROUND):
            rounds.append([[] for _ in range(ranks)])
            work, values, rank = [0] * ranks, [0] * ranks, 0
        rounds[-1][rank].append(matrix)
        work[rank] += cost(matrix)
        values[rank] += matrix.numel()
    return rounds


def working_bytes(matrices: Sequence[Tensor], layout: Layout, dtype: torch.dtype) -> int:
    """The most that a rank holds in a round: its part of the tensors, and all that is made of them."""
    most = 0
    for owned in share_out(matrices, layout.replicas * layout.shards):
        parts = sum(matrix.numel() for matrix in _joined(owned)) // layout.shards
        for own in owned:
            values = sum(matrix.numel() for matrix in own)
            stacks = (len(found) * _held(*shape) for shape, found in _by_shape(own).items())
            gathered = (layout.replicas + 1) * values * (layout.replicas > 1)
            work = values * (layout.shards > 1) + max([gathered, 2 * values * (layout.shards > 1), *stacks])
            most = max(most, parts * own[0].itemsize + work * dtype.itemsize if own else 0)
    return most


def _held(rows: int, columns: int) -> int:
    """The values that an iteration holds: the matrix as given, before and after, and two Gram matrices."""
    return 3 * rows * columns + 2 * min(rows, columns) ** 2


def cost(matrix: Tensor) -> int:
    """The multiplications to form its smaller Gram matrix, square that, and multiply by the result."""
    short, long = sorted((len(matrix), matrix.shape[1:].numel()))
    return short**2 * (short + 2 * long)


def _apply(function: Function, matrices: Sequence[Tensor], dtype: torch.dtype) -> None:
    """In place, with one call for all of a shape."""
    for shape, found in _by_shape(matrices).items():
        stacked = _packed(found, found[0].new_empty(0, dtype=dtype), len(found) * found[0].numel())
        _unpack(function(stacked.view(-1, *shape)).flatten(), found)


def _by_shape(matrices: Sequence[Tensor]) -> dict[tuple[int, int], list[Tensor]]:
    alike = defaultdict(list)
    for matrix in matrices:
        alike[len(matrix), matrix.shape[1:].numel()].append(matrix)
    return alike


def _rows(whole: Tensor, shard: int, shards: int) -> Tensor:
    """Those that FSDP gives to this shard. The last shards may have fewer, or none."""
    count = -(-len(whole) // shards)
    return whole[shard * count :][:count]


def _packed(tensors: Sequence[Tensor], like: Tensor, size: int) -> Tensor:
    """Their values in a row, at the start of a new tensor of this size."""
    values = like.new_empty(size)
    if tensors:
        torch._foreach_copy_(_places(values, tensors), list(tensors))
    return values


def _unpack(values: Tensor, tensors: Sequence[Tensor]) -> None:
    if tensors:
        torch._foreach_copy_(list(tensors), _places(values, tensors))


def _places(values: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    sizes = [tensor.numel() for tensor in tensors]
    return [part.view(t.shape) for part, t in zip(values[: sum(sizes)].split(sizes), tensors, strict=True)]


def _joined(lists: Iterable[list[Tensor]]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]
