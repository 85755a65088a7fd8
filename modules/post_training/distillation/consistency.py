"""Consistency distillation in latent space (LCM: Luo et al. 2023), as VideoLCM (Wang et al. 2023) uses it."""

import random
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from ....utils.devices import to_device
from ....utils.errors import UserError
from ....utils.interfaces.data import ClipBatch
from ....utils.registry import TASK
from ....utils.seeding import seed_torch
from ...diffusion.process import weighted_mean
from .student import Distillation


@TASK.register_class("lcm")
class ConsistencyDistillation(Distillation):
    """The student learns to give the same clean clip from each point of one of the teacher's trajectories.

    Args:
        solver_steps: into how many steps the teacher's trajectories are divided.
        huber_c: errors below this count by their square, and larger ones by their size.
    """

    # At 0.35x, a small model diverged.
    usual = {"optimizer": {"lr": "1x"}}, {"optimizer": {"lr": "0.035x"}}

    def __init__(
        self, solver_steps: Annotated[int, Field(ge=2)] = 50, huber_c: PositiveFloat = 0.001, **settings: Any
    ) -> None:
        super().__init__(**settings)
        if solver_steps > (most := self.diffusion.num_timesteps):
            raise UserError(
                f"task.solver_steps: should be at most diffusion.num_timesteps ({most}), got {solver_steps}"
            )
        self.solver_steps, self.huber_c = solver_steps, huber_c

    def loss(self, model: nn.Module, batch: ClipBatch, step: int | None = None) -> Tensor:
        """LCM's algorithm 1. The target is the student itself, with no EMA (Song and Dhariwal 2023)."""
        latents, context = self.prepare(model, batch)
        student, diffusion = self.student(model, context), self.diffusion
        times = to_device(torch.tensor(diffusion.even_timesteps(latents, self.solver_steps)), self.device)
        index = torch.randint(len(times), (len(latents),), device=self.device)
        t, earlier = times[index], times[(index + 1).clamp(max=len(times) - 1)]
        x_t, seed = diffusion.add_noise(latents, t), random.getrandbits(63)
        with torch.no_grad():
            x0, eps = diffusion.estimate(self.denoiser(self.teacher, context, self.teacher_guidance), x_t, t)
            seed_torch(seed, self.device)  # with other dropout masks, the two could never agree
            target, _ = diffusion.estimate(student, diffusion.add_noise(x0, earlier, eps), earlier)
            # The boundary condition: the last step ends at a clean clip, which stands for itself.
            target = torch.where((index == len(times) - 1).view(-1, *[1] * (x0.ndim - 1)), x0, target)
        seed_torch(seed, self.device)
        made, _ = diffusion.estimate(student, x_t, t)
        return weighted_mean(pseudo_huber(made - target, self.huber_c), context.weights)


def pseudo_huber(error: Tensor, c: float) -> Tensor:
    """Song and Dhariwal 2023, equation 9, for each latent."""
    return (error.square() + c**2).sqrt() - c
