"""One optimizer update: accumulate, agree among the ranks, clip, step."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...utils.config import Config
from ...utils.config.specs import build
from ...utils.errors import UserError
from ...utils.interfaces.base import implements
from ...utils.interfaces.training import Task
from ...utils.seeding import derive_seed, seed_globally
from ..data.loader import MicroBatch
from ..distributed.parallel import ParallelModel
from ..distributed.world import World
from ..optim.ema import ShardedEma
from ..optim.param_groups import rate_groups
from ..precision import LossScale, autocast
from ..profiling.flops import FlopTally


class Outcome(NamedTuple):
    """What an update came to. Only `losses` differs between the ranks."""

    applied: bool
    rescaled: bool  # skipped only because the float16 loss scale was too high
    loss: float
    grad_norm: float
    lr: float
    totals: dict[str, float]  # the caller's counts, summed over the ranks
    losses: Tensor  # of this rank's micro-batches


class Updater:
    """Owns the optimizer, the schedule, the loss scale and the EMA."""

    def __init__(
        self, task: Task, model: ParallelModel, cfg: Config, world: World, factors: Mapping[str, float]
    ) -> None:
        """`factors` multiply the gradients of the parameters that they name."""
        self.task, self.model, self.cfg, self.world = task, model, cfg, world
        groups = rate_groups(model.module, cfg.optimizer.lr_factors)
        self.optimizer = build("optimizer", cfg.optimizer, params=[{"params": g} for g in groups.values()])
        self.schedule = build("schedule", cfg.schedule)
        self.scale = LossScale() if cfg.train.precision == "fp16" else None
        self.ema = ShardedEma(model.module, cfg.ema.decay, model.mesh) if cfg.ema.decay else None
        self.flops = FlopTally()
        self._rates = [cfg.optimizer.lr * factor for factor in groups]
        names = {parameter: name for name, parameter in model.module.named_parameters()}
        self._factors = [float(factors.get(names[p], 1)) for p in model.parameters] if factors else None

    def update(
        self,
        micro_batches: Sequence[MicroBatch],
        step: int,
        total_steps: int,
        count: Callable[[], Mapping[str, float]],
    ) -> Outcome:
        """Make update `step + 1`, unless a loss or gradient on any rank is not finite.

        What `count` gives travels with the one collective that settles this, at no further wait.
        """
        scale = self.scale.value if self.scale else 1.0
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        losses, loss = self._accumulate(micro_batches, scale)
        gradients = self.model.gradients()
        if self._factors:
            torch._foreach_mul_(gradients, self._factors)
        square = torch.nn.utils.get_total_norm(gradients).float().square() / self.model.replicas
        counts = count()
        extra = torch.tensor(list(counts.values()), dtype=torch.float32).to(loss.device, non_blocking=True)
        mean_loss, norm_square, *totals = self.world.sum(
            torch.cat([loss[None], square[None], extra])
        ).tolist()
        grad_norm = math.sqrt(norm_square) / scale

        applied = math.isfinite(mean_loss) and math.isfinite(grad_norm)
        if applied:
            self._clip(gradients, grad_norm, scale)
            self._step(self.schedule(step, total_steps))
            self.world.broadcast(self.model.buffers())  # checkpoints and evaluations know only one set
        else:
            self._put_back(buffers)  # running statistics saw the bad batch too
        self.model.clear_gradients()
        if self.scale and math.isfinite(mean_loss):
            self.scale.update(overflowed=not applied)
        rescaled = not applied and math.isfinite(mean_loss) and scale > 1
        lr = self.optimizer.param_groups[0]["lr"]
        return Outcome(
            applied, rescaled, mean_loss, grad_norm, lr, dict(zip(counts, totals, strict=True)), losses
        )

    def rehearse(self, micro: MicroBatch) -> None:
        """Make the passes for `micro`, and leave the model as it was. A collective."""
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        self._accumulate([micro], 1.0)
        self._put_back(buffers)
        self.model.clear_gradients()
        self.flops.take()

    def _put_back(self, buffers: Sequence[Tensor]) -> None:
        for buffer, before in zip(self.model.buffers(), buffers, strict=True):
            buffer.copy_(before)

    def _accumulate(self, micro_batches: Sequence[MicroBatch], scale: float) -> tuple[Tensor, Tensor]:
        """Run the passes. Returns each micro-batch's loss, and this rank's part of the update's loss."""
        device, losses, parts = self.world.device, [], []
        for micro, share in zip(micro_batches, self._shares(micro_batches), strict=True):
            seed_globally(derive_seed(self.cfg.seed, "loss", micro.number), device)
            with self.model.reducing(last=micro is micro_batches[-1]):
                with autocast(self.cfg.train.precision, device), self.flops.of(micro):
                    loss = self.task.loss(self.model.wrapped, micro.on(device)).float().mean()
                (loss * (share * self.world.size * scale)).backward()  # the ranks' gradients are averaged
            losses.append(loss.detach())
            parts.append(loss.detach() * share)
        return torch.stack(losses), torch.stack(parts).sum()

    def _shares(self, micro_batches: Sequence[MicroBatch]) -> list[float]:
        """Each micro-batch's share of the whole update, over all ranks."""
        if not implements(self.task.weight):
            return [1 / (len(micro_batches) * self.world.size)] * len(micro_batches)
        weights = [float(self.task.weight(micro.batch)) for micro in micro_batches]
        total = self.world.sum(torch.tensor(sum(weights), dtype=torch.float64)).item()
        if not total > 0:
            raise UserError(f"task: the micro-batches of an update have a total weight of {total:g}")
        return [weight / total for weight in weights]

    def _clip(self, gradients: list[Tensor], norm: float, scale: float) -> None:
        clip_norm, clip_value = self.cfg.train.clip_norm, self.cfg.train.clip_value
        factor = (clip_norm / norm if clip_norm and norm > clip_norm else 1.0) / scale
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        if clip_value:
            torch._foreach_clamp_min_(gradients, -clip_value)
            torch._foreach_clamp_max_(gradients, clip_value)

    def _step(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        self.optimizer.step()
        if self.ema:
            self.ema.update()
