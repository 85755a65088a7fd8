"""What one trained network has of its own: an optimizer, a schedule and an EMA."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import implicit_replication

from ...utils.config.specs import build
from ...utils.errors import UserError
from ..checkpoint.stored import MODEL
from ..distributed.matrices import SharedMatrices
from ..distributed.shards import local
from ..setup.networks import Network
from .ema import ShardedEma
from .hidden import describe_split, hidden_matrices, working_dtype
from .param_groups import rate_groups


class Optimization:
    def __init__(
        self, network: Network, mesh: DeviceMesh | None, factors: Mapping[str, float], precision: str
    ) -> None:
        """`factors` multiply the gradients of the parameters that they name."""
        assert network.optimizer and network.schedule
        self.network, module, spec = network, network.module, network.optimizer
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.parameters = list(trainable.values())
        groups = [{"params": g, "lr_factor": f} for f, g in rate_groups(module, spec.lr_factors).items()]
        dtype = working_dtype(precision, self.parameters[0].is_cuda)
        hidden = SharedMatrices(hidden_matrices(spec, module), mesh, dtype)
        self.optimizer = build("optimizer", spec, params=groups, hidden_matrices=hidden)
        if (
            not isinstance(self.optimizer, torch.optim.Optimizer)
            or "lr" not in self.optimizer.param_groups[0]
        ):
            raise UserError(f"optimizer: {spec.type} should give a torch optimizer whose groups have an 'lr'")
        if spec.lr_factors and not all("lr_factor" in group for group in self.optimizer.param_groups):
            raise UserError(f"optimizer.lr_factors: {spec.type} drops the groups that it is given")
        self._built = [dict(group) for group in self.optimizer.param_groups]
        self.schedule = build("schedule", network.schedule)
        self.ema = (
            ShardedEma(module, network.ema_decay, mesh, network.warms_ema) if network.ema_decay else None
        )
        self._factors = [float(factors.get(name, 1)) for name in trainable] if factors else None

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def describe(self) -> str:
        name = type(self.network.module).__name__ if self.network.name == MODEL else self.network.name
        split = describe_split(self.network.optimizer or {}, self.network.module)
        count = sum(parameter.numel() for parameter in self.parameters)
        return f"{name} ({count:,} parameters{split and f', {split}'})"

    def has_turn(self, step: int) -> bool:
        return step % self.network.every == 0

    def gradients(self) -> list[Tensor]:
        """This rank's part of each, once per update. A parameter that no batch used gets zeros."""
        gradients = []
        for parameter in self.parameters:
            if (gradient := parameter.grad) is None:
                gradient = parameter.grad = torch.zeros_like(parameter)
            gradients.append(gradient if type(gradient) is Tensor else local(gradient))
        if self._factors:
            torch._foreach_mul_(gradients, self._factors)
        return gradients

    def step(self, step: int, total_steps: int) -> None:
        factor = self.schedule(step, total_steps)
        for group, built in zip(self.optimizer.param_groups, self._built, strict=True):
            group["lr"] = built["lr"] * built.get("lr_factor", 1) * factor
        if isinstance(self.parameters[0], DTensor):
            self._step_sharded()
        else:
            self.optimizer.step()
        if self.ema:
            self.ema.update()

    def _step_sharded(self) -> None:
        with implicit_replication():  # the optimizer's plain tensors count as equal on all ranks
            self.optimizer.step()
        # A sum that is left in parts on the ranks would round otherwise than the whole one of a resume.
        for state in (self.optimizer.state.get(parameter, {}) for parameter in self.parameters):
            for key, value in state.items():
                if isinstance(value, DTensor) and value.placements[-1].is_partial():
                    state[key] = value.redistribute(placements=[Replicate()] * value.device_mesh.ndim)

    def group_states(self) -> list[dict[str, Any]]:
        """What the optimizer has written into its groups, as some count their steps there."""
        return [
            {k: v for k, v in group.items() if k != "lr" and (k not in built or _has_moved(v, built[k]))}
            for group, built in zip(self.optimizer.param_groups, self._built, strict=True)
        ]


def _has_moved(value: object, built: object) -> bool:
    return isinstance(value, Tensor) or (value is not built and value != built)
