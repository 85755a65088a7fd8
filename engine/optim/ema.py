"""The exponential moving average of the weights."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..distributed.shards import as_sharded, local

WARMUP_POWER = 8  # the average then lags about a ninth of its updates behind the weights


class ShardedEma:
    """A float32 average of the trainable parameters, of which each rank keeps an equal slice.

    Under FSDP the slices are the parameters' own shards, so an update never communicates.
    """

    def __init__(
        self, model: nn.Module, decay: float, mesh: DeviceMesh | None, warms_up: bool = True
    ) -> None:
        self.decay, self.warms_up = decay, warms_up
        self.updates = 0  # since the average began, which may be later than the run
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
        self.updates = 0

    def update(self) -> None:
        """The warm-up is the power function of EDM2 (Karras et al. 2024). Its first decay is 0."""
        self.updates += 1
        decay = min(self.decay, (1 - 1 / self.updates) ** WARMUP_POWER) if self.warms_up else self.decay
        torch._foreach_lerp_(self._averages, [source.float() for source in self._sources], 1 - decay)
