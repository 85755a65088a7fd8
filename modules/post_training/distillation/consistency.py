"""Consistency distillation in latent space (LCM: Luo et al. 2023), as VideoLCM (Wang et al. 2023) uses it."""

from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from ....utils.devices import to_device
from ....utils.interfaces.data import ClipBatch
from ....utils.registry import TASK
from ...diffusion.process import weighted_mean
from .student import Distillation


@TASK.register_class("lcm")
class ConsistencyDistillation(Distillation):
    """The student learns to give the same clean clip from each point of one of the teacher's trajectories.

    Args:
        solver_steps: into how many steps the teacher's trajectories are divided.
        huber_c: errors below this count by their square, and larger ones by their size.
    """

    usual = (
        {"optimizer": {"lr": "1x"}},
        {"optimizer": {"lr": "0.035x"}},
    )  # at 0.35x, the default model diverges

    def __init__(
        self, solver_steps: Annotated[int, Field(ge=2)] = 50, huber_c: PositiveFloat = 0.001, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.solver_steps, self.huber_c = solver_steps, huber_c

    def loss(self, model: nn.Module, batch: ClipBatch, step: int | None = None) -> Tensor:
        """Algorithm 1 of the LCM paper. The target is the student itself, with no EMA (Song and Dhariwal 2023)."""
        latents, context = self.prepare(model, batch)
        student, diffusion = self.student(model, context), self.diffusion
        times = to_device(torch.tensor(diffusion.even_timesteps(latents, self.solver_steps)), self.device)
        index = torch.randint(len(times), (len(latents),), device=self.device)
        t, earlier = times[index], times[(index + 1).clamp(max=len(times) - 1)]
        x_t = diffusion.add_noise(latents, t)
        with torch.no_grad():
            x0, eps = diffusion.estimate(self.denoiser(self.teacher, context, self.teacher_guidance), x_t, t)
            target, _ = diffusion.estimate(student, diffusion.add_noise(x0, earlier, eps), earlier)
            # The boundary condition: the last step ends at a clean clip, which stands for itself.
            target = torch.where((index == len(times) - 1).view(-1, *[1] * (x0.ndim - 1)), x0, target)
        made, _ = diffusion.estimate(student, x_t, t)
        return weighted_mean(pseudo_huber(made - target, self.huber_c), context.weights)


def pseudo_huber(error: Tensor, c: float) -> Tensor:
    """Song and Dhariwal 2023, equation 9, for each latent."""
    return (error.square() + c**2).sqrt() - c
