"""One update: accumulate, agree among the ranks, and step each network whose turn it is."""

import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import DistError

from ...utils.config.schema import Train
from ...utils.devices import to_device
from ...utils.errors import UserError
from ...utils.interfaces.base import implements
from ...utils.interfaces.training import Task
from ...utils.seeding import derive_seed, seed_globally, seed_torch
from ..checkpoint.stored import MODEL
from ..data.loader import MicroBatch
from ..distributed.parallel import Parallel
from ..optim.optimization import Optimization
from ..precision import LossScale, autocast
from ..profiling.flops import FlopTally
from .loss import Loss


class Outcome(NamedTuple):
    """What an update came to. Only `losses` and `failure` differ between the ranks."""

    applied: bool
    rescaled: bool  # skipped only because the float16 loss scale was too high
    metrics: dict[str, float]
    totals: dict[str, float]  # the caller's counts, summed over the ranks
    losses: list[float]  # of this rank's micro-batches
    failure: Exception | None  # of this rank's loss. `totals["failed"]` counts the ranks that have one


class Term(NamedTuple):
    """A named value of one micro-batch."""

    name: str
    share: float
    value: Tensor


class Updater:
    def __init__(
        self,
        task: Task,
        parallel: Parallel,
        optimizations: Mapping[str, Optimization],
        train: Train,
        seed: int,
    ) -> None:
        self.task, self.parallel, self.optimizations, self.world = (
            task,
            parallel,
            optimizations,
            parallel.world,
        )
        self.scale = LossScale() if train.precision == "fp16" else None
        self.flops = FlopTally()
        self._train, self._seed, self._loss = train, seed, Loss(task)
        self._is_weighted = implements(task.weight)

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
        scale, mesh = self.scale.value if self.scale else 1.0, self.parallel.mesh
        buffers = [buffer.clone() for buffer in self.parallel.buffers()]
        failures: list[Exception] = []
        try:
            terms = self._accumulate(
                micro_batches, step, scale, failures if self.parallel.can_stand_in else None
            )
        except Exception:  # the networks become as they were, so that the last step can still be saved
            self.parallel.reshard()
            self._tidy(buffers)
            if failures:
                raise failures[0] from None
            raise
        gradients = {name: own.gradients() for name, own in self.optimizations.items() if own.has_turn(step)}

        losses = [term for term in terms if term.name == "loss"]
        loss = torch.stack([term.value * term.share for term in losses]).sum()
        copies = mesh.size // mesh.shards  # how many ranks hold each gradient value
        squares = [torch.nn.utils.get_total_norm(g).float().square() / copies for g in gradients.values()]
        counts = {**count(), "terms": len(terms) - len(losses), "failed": len(failures)}
        extra = to_device(torch.tensor(list(counts.values()), dtype=torch.float32), loss.device)
        summed = self.world.sum(torch.cat([torch.stack([loss, *squares]), extra]))
        values = iter(torch.cat([summed, torch.stack([term.value for term in terms])]).tolist())
        metrics = {"loss": next(values)}
        norms = {name: math.sqrt(next(values)) / scale for name in gradients}
        totals = {name: next(values) for name in counts}
        mine = [(term.name, term.share, value) for term, value in zip(terms, values, strict=True)]

        is_finite = math.isfinite(metrics["loss"])
        if applied := is_finite and all(map(math.isfinite, norms.values())):
            # The ranks' generators differ by now, and an optimizer that draws must draw alike on all.
            seed_torch(derive_seed(self._seed, "step", step), self.world.device)
            for name, norm in norms.items():
                self._clip(gradients[name], norm, scale)
                self.optimizations[name].step(step, total_steps)
                suffix = f"_{name}" * (name != MODEL)
                metrics |= {f"lr{suffix}": self.optimizations[name].lr, f"grad_norm{suffix}": norm}
            self.world.broadcast(self.parallel.buffers())  # checkpoints and evaluations know only one set
            metrics = self._means(mine) | metrics if totals["terms"] else metrics
        self._tidy(None if applied else buffers)  # running statistics saw a bad batch too
        if self.scale and is_finite:
            self.scale.update(overflowed=not applied)
        rescaled = not applied and is_finite and scale > 1
        own_losses = [value for name, _, value in mine if name == "loss"]
        return Outcome(applied, rescaled, metrics, totals, own_losses, next(iter(failures), None))

    def rehearse(self, micro: MicroBatch, exchange: bool = True) -> None:
        """Make the passes for `micro`, and leave the networks as they were, even if they fail. A collective.

        Without `exchange`, replicas keep their gradients, and so one may fail while the others go on.
        """
        buffers = [buffer.clone() for buffer in self.parallel.buffers()]
        try:
            self._accumulate([micro], 0, 1.0, None, exchange)
        finally:
            self._tidy(buffers)
            self.flops.take()

    def _tidy(self, buffers: Sequence[Tensor] | None) -> None:
        """Drop all gradients, and put these values back into the buffers."""
        for buffer, before in zip(self.parallel.buffers(), buffers, strict=True) if buffers else ():
            buffer.copy_(before)
        for own in self.optimizations.values():
            self.parallel.clear(own.parameters)

    def _accumulate(
        self,
        micro_batches: Sequence[MicroBatch],
        step: int,
        scale: float,
        failures: list[Exception] | None,
        exchange: bool = True,
    ) -> list[Term]:
        """An error of the loss goes into `failures`, if that is given, and its value counts as NaN."""
        device, terms = self.world.device, list[Term]()
        turns = tuple(own.has_turn(step) for own in self.optimizations.values())

        def compute(micro: MicroBatch) -> dict[str, Tensor]:
            try:
                if not failures:
                    with autocast(self._train.precision, device), self.flops.of(micro, turns):
                        return self._loss(self.task.model, micro.on(device), step)
            except Exception as error:
                if failures is None or isinstance(error, DistError):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the activations
                failures.append(error)
            return {"loss": self.parallel.stand_in()}

        def forward(micro: MicroBatch, share: float) -> Tensor:
            found = compute(micro)
            terms.extend(
                Term(name, share, to_device(value.detach(), device)) for name, value in found.items()
            )
            return found["loss"]

        for micro, share in zip(micro_batches, self._shares(micro_batches), strict=True):
            seed_globally(derive_seed(self._seed, "loss", micro.number), device)
            factor = share * self.world.size * scale  # the ranks' gradients are averaged
            self.parallel.passes(
                partial(forward, micro, share), factor, last=exchange and micro is micro_batches[-1]
            )
        return terms

    def _shares(self, micro_batches: Sequence[MicroBatch]) -> list[float]:
        """Each micro-batch's share of the whole update, over all ranks. A sequence group divides it."""
        if not self._is_weighted:
            return [1 / (len(micro_batches) * self.world.size)] * len(micro_batches)
        weights = [float(self.task.weight(micro.batch)) for micro in micro_batches]
        total = self.world.sum(torch.tensor(sum(weights), dtype=torch.float64)).item()
        if not total > 0:
            raise UserError(f"task: the micro-batches of an update have a total weight of {total:g}")
        return [weight / total for weight in weights]

    def _means(self, mine: list[tuple[str, float, float]]) -> dict[str, float]:
        """Each term over the micro-batches that have it, which may be those of a few ranks. A collective."""
        found = defaultdict(list)
        for name, share, value in (term for terms in self.world.gather(mine) for term in terms):
            found[name].append((share, value))
        shares = {name: sum(share for share, _ in pairs) for name, pairs in found.items()}
        return {name: sum(s * v for s, v in found[name]) / shares[name] for name in found if shares[name]}

    def _clip(self, gradients: list[Tensor], norm: float, scale: float) -> None:
        clip_norm, clip_value = self._train.clip_norm, self._train.clip_value
        factor = (clip_norm / norm if clip_norm and norm > clip_norm else 1.0) / scale
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        if clip_value:
            torch._foreach_clamp_min_(gradients, -clip_value)
            torch._foreach_clamp_max_(gradients, clip_value)
