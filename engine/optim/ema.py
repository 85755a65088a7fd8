"""The exponential moving average of the weights."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..distributed.shards import as_sharded, local


class ShardedEma:
    """A float32 average of the trainable parameters, of which each rank keeps an equal slice.

    Under FSDP the slices are the parameters' own shards, so an update never communicates.
    """

    def __init__(self, model: nn.Module, decay: float, mesh: DeviceMesh | None) -> None:
        self.decay = decay
        self._model, self._mesh = model, mesh
        self.weights = {name: p.to(torch.float32, copy=True) for name, p in self._shards().items()}
        self._averages = [local(weight) for weight in self.weights.values()]
        self._sources = [local(shard) for shard in self._shards().values()]

    def _shards(self) -> dict[str, Tensor]:
        parameters = self._model.named_parameters()
        return {name: as_sharded(p, self._mesh) for name, p in parameters if p.requires_grad}

    def reset(self) -> None:
        """Start the average again from the current weights."""
        torch._foreach_copy_(self._averages, self._sources)

    def update(self) -> None:
        torch._foreach_lerp_(self._averages, [source.float() for source in self._sources], 1 - self.decay)
