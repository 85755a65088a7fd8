"""Distribution matching distillation (DMD2: Yin et al. 2024), without its adversarial term."""

import logging
import math
import random
from collections.abc import Mapping
from itertools import count, pairwise
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ....utils.errors import UserError
from ....utils.interfaces.components import Denoise
from ....utils.interfaces.data import ClipBatch, slot_buckets
from ....utils.interfaces.training import Frozen, Trained
from ....utils.registry import TASK
from ...diffusion.process import weighted_mean
from ...tasks.diffusion.inputs import Context
from ...tasks.diffusion.task import Share
from ...tasks.diffusion.weights import loss_weights
from .student import Distillation

log = logging.getLogger(__name__)

_LEVELS = 0.02, 0.98  # of the timesteps' range. At its very ends, both scores are unreliable.


@TASK.register_class("dmd")
class DistributionMatching(Distillation):
    """Moves the student's clips towards what the teacher finds likely, and away from what it makes now.

    A critic learns the second. Of the data, only the captions, the shapes and any conditions count.

    Args:
        critic_updates: how many updates the critic gets for each of the student's.
        critic_optimizer: keys that change the recipe's `optimizer` for the critic, such as `{lr: 1e-5}`.
        guided_below: the teacher is guided only where the noise's share, `sigma / (alpha + sigma)`, is at
            most this. At high noise, guidance drives the student's colours too far and its clips together.
    """

    usual = (
        {"optimizer": {"lr": "0.2x"}},
        {
            "optimizer": {"lr": "0.15x"},
            "task": {"critic_updates": 1, "critic_optimizer": {"lr": "0.35x"}, "guided_below": 0.67},
        },
    )

    def __init__(
        self,
        critic_updates: PositiveInt = 5,
        critic_optimizer: Mapping[str, Any] | None = None,
        guided_below: Share = 1.0,
        data: Any = None,
        **settings: Any,
    ) -> None:
        super().__init__(data=data, **settings)
        if guided_below < 1 and self.model.embeds_guidance:
            raise UserError("task.guided_below: this model takes its guidance as an input, at all levels")
        self.guided_below = guided_below
        self.critic, self.critic_optimizer = self.twin(is_trained=True), critic_optimizer or {}
        # With a common factor, the student's turns would meet some slots always, and others never.
        slots = len(slot_buckets(data)) if data else 1
        self.every = next(n for n in count(critic_updates) if math.gcd(n, slots) == 1)
        if self.every != critic_updates and self.device.type != "meta":
            log.info(
                "The critic gets %d updates for each of the student's, so that it meets all slots", self.every
            )

    def named_networks(self) -> Mapping[str, Trained | Frozen]:
        return {
            **super().named_networks(),
            "model": Trained(self.model, every=self.every),
            "critic": Trained(self.critic, optimizer=self.critic_optimizer, ema=0),
        }

    def loss(self, model: nn.Module, batch: ClipBatch, step: int | None = None) -> dict[str, Tensor]:
        latents, context = self.prepare(model, batch)
        keeps_first = bool(context.opening and self.model.opening_use.is_kept)
        # A loss mask is of another clip than the student's.
        weights = loss_weights(None, latents, keeps_first)
        is_students_turn = not (model.training and (step or 0) % self.every)
        with torch.set_grad_enabled(is_students_turn and torch.is_grad_enabled()):
            made = self._simulated(self.student(model, context), latents)
        critic = self.denoiser(self.critic, context)
        terms = {"matching": self._matching(made, critic, context, weights)} if is_students_turn else {}
        return terms | {"critic": self.diffusion.loss(critic, made.detach(), weights=weights)}

    def _simulated(self, student: Denoise, like: Tensor) -> Tensor:
        """Section 4.5: the student samples as it will later, up to a random step. Only that has gradients."""
        levels, estimate = self.diffusion.levels_for(like), self.diffusion.estimator(student)
        levels, x = levels[: random.randint(1, len(levels))], torch.randn(like.shape, device=self.device)
        with torch.no_grad():
            for now, after in pairwise(levels):
                x = after.alpha * estimate(x, now)[0] + after.sigma * torch.randn(x.shape, device=self.device)
        made: Tensor = estimate(x, levels[-1])[0]
        return made

    def _matching(self, made: Tensor, critic: Denoise, context: Context, weights: Tensor | None) -> Tensor:
        with torch.no_grad():
            low, high = (round(level * self.diffusion.num_timesteps) for level in _LEVELS)
            t = self.diffusion.draw_timesteps(made).clamp(low, min(high, self.diffusion.num_timesteps - 1))
            x_t = self.diffusion.add_noise(made, t)
            real, _ = self.diffusion.estimate(self._teacher_at(t, context), x_t, t)
            fake, _ = self.diffusion.estimate(critic, x_t, t)
        return matching_loss(made, real, fake, weights)

    def _teacher_at(self, t: Tensor, context: Context) -> Denoise:
        """At too high a noise, guidance steers away from the caption itself, and so not at all."""
        if self.guided_below == 1:
            return self.denoiser(self.teacher, context, self.teacher_guidance)
        alpha, sigma = self.diffusion.scales(t, t)
        is_guided = sigma <= self.guided_below * (alpha + sigma)
        away_from = context.text.map(
            lambda own, null: torch.where(is_guided.view(-1, *[1] * (own.ndim - 1)), null, own),
            self.encoders.null_text,
        )
        return self.steered(self.teacher, context, away_from, self.teacher_guidance, self.guidance_rescale)


def matching_loss(made: Tensor, real: Tensor, fake: Tensor, weights: Tensor | None = None) -> Tensor:
    """Each sample's loss, whose gradient is equation 7 of DMD (Yin et al. 2023), weighted by equation 8.

    `real` and `fake` are the clean clips that the teacher and the critic see in a noisy copy of `made`.
    """
    size = weighted_mean((made.detach() - real).abs(), weights).clamp(min=1e-6)
    gradient = (fake - real) / size.view(-1, *[1] * (made.ndim - 1))
    return weighted_mean((made - (made - gradient).detach()).square(), weights) / 2
