"""What both ways of distilling share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....utils.errors import UserError
from ....utils.interfaces.components import Denoise
from ...diffusion.process import Process
from ...tasks.diffusion.inputs import Context
from ..base import PostTraining


class Distillation(PostTraining):
    """The model is the student. No caption is dropped, since it never makes a pass without one."""

    loss_part_names: Sequence[str] = ()  # a student is no denoiser, so that loss says nothing of it

    def __init__(self, p_zero: float = 0.0, guide_scale: float = 1.0, **settings: Any) -> None:
        if p_zero:
            raise UserError(
                "task.p_zero: a student's guidance is built in, so it has no use for the null text"
            )
        super().__init__(p_zero=p_zero, guide_scale=guide_scale, **settings)
        if not isinstance(self.diffusion, Process):
            raise UserError(
                "diffusion: distilling needs GaussianDiffusion, FlowMatching or a subclass of them"
            )

    def student(self, model: nn.Module, context: Context) -> Denoise:
        """The model as `sample` calls it: in one pass."""
        if self.model.embeds_guidance:
            context = context._replace(guidance=torch.full_like(context.fps, self.guide_scale))
        return self.denoiser(model, context)

    @torch.no_grad()
    def teachers_estimate(self, context: Context, x_t: Tensor, t: Tensor) -> Sequence[Tensor]:
        """The x0 and the eps that the guided teacher sees."""
        estimate: Sequence[Tensor] = self.diffusion.estimate(
            self.denoiser(self.teacher, context, self.teacher_guidance), x_t, t
        )
        return estimate
