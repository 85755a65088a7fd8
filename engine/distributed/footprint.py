"""The bytes that sharding holds on a rank beside the shards. The networks may be on the meta device."""

from collections.abc import Collection, Iterable

from torch import Tensor

from ...utils.interfaces.components import Model
from ..precision import DTYPES
from ..setup.networks import Network
from .inference import block_parameters
from .mesh import Mesh
from .rounding import rounded_names
from .shards import shard_size


def training_bytes(networks: Iterable[Network], mesh: Mesh, precision: str) -> int:
    """The most that FSDP holds during the passes: gathered weights, their gradients, and its buffers."""
    if mesh.shards == 1:
        return 0
    outside, outside_gradients, blocks = 0, 0, [(0, 0)]
    for model in (network.module for network in networks if network.is_spread):
        parameters = dict(model.named_parameters())
        trained = {name: p for name, p in parameters.items() if p.requires_grad}
        sizes, gradients = (
            _sizes(model, parameters, mesh.shards, precision),
            _sizes(model, trained, mesh.shards),
        )
        for block, names in block_parameters(model).items():
            if len(names) == len(list(block.parameters())):  # any other is gathered with the root
                blocks.append((sum(map(sizes.pop, names)), sum(gradients.pop(name, 0) for name in names)))
        outside += sum(_sizes(model, sizes, mesh.shards).values())
        outside_gradients += sum(gradients.values())
    # In the backward pass a block has its gradients, while the next is gathered and the last is reduced.
    within = max(2 * weights + 2 * gradients for weights, gradients in blocks)
    at_end = outside_gradients + max(gradients for _, gradients in blocks)
    return outside + max(within, at_end, outside)


def inference_bytes(networks: Iterable[Network], mesh: Mesh, precision: str) -> int:
    """What the networks' copies add during a preview or an evaluation, without activations."""
    ranks = mesh.shards if mesh.shards > 1 else mesh.size
    outside, largest = 0, 0
    for network in (network for network in networks if network.is_spread):
        model = network.module
        outside += sum(buffer.nbytes for buffer in model.buffers())
        averaged = {name for name, p in model.named_parameters() if p.requires_grad and network.ema_decay}
        sharded = dict(model.named_parameters()) if mesh.shards > 1 else averaged if ranks > 1 else ()
        sizes = _sizes(model, sharded, ranks, precision if mesh.shards > 1 else "fp32")
        for names in block_parameters(model).values():
            largest = max(largest, sum(sizes.pop(name, 0) for name in names))
        outside += sum(_sizes(model, sizes, ranks).values())
    return outside + 2 * largest  # as it arrives, and sorted into tensors


def _sizes(model: Model, names: Collection[str], ranks: int, precision: str = "fp32") -> dict[str, int]:
    """The bytes of each of these parameters when it is gathered."""
    rounded = rounded_names(model) if precision != "fp32" else ()

    def size(name: str, parameter: Tensor) -> int:
        dtype = DTYPES[precision] if name in rounded else parameter.dtype
        return ranks * shard_size(parameter, ranks) * dtype.itemsize

    return {name: size(name, p) for name, p in model.named_parameters() if name in names and p.ndim}
