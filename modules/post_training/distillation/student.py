"""What both ways of distilling share."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from ....utils.config.merge import merge
from ....utils.errors import UserError
from ....utils.interfaces.components import Denoise
from ...diffusion.process import Process
from ...tasks.diffusion.inputs import Context
from ..base import PostTraining

log = logging.getLogger(__name__)


class Distillation(PostTraining):
    """The model is the student. No caption is dropped, since it never makes a pass without one."""

    loss_part_names: Sequence[str] = ()  # a student is no denoiser, so that loss says nothing of it

    #: What the recipe leaves open, for a published model (the papers' settings) and for one trained here.
    usual: ClassVar[tuple[dict[str, Any], dict[str, Any]]] = {}, {}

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
        if not self.diffusion.is_distilled and self.device.type != "meta":
            sampler = self.diffusion.sampler["type"]
            log.warning("diffusion.sampler: a student learns to sample with consistency, not %s", sampler)

    @classmethod
    def adjusted_defaults(cls, defaults: dict[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
        if last := defaults["diffusion"].get("last_sigma"):  # a student's last step would do next to nothing
            teachers = {"teacher_sampling": {"last_sigma": last}}
            defaults = merge(defaults, {"diffusion": {"last_sigma": None}, "task": teachers})
        published, own = cls.usual
        return merge(defaults, published if defaults["model"].get("pretrained") else own)

    def student(self, model: nn.Module, context: Context) -> Denoise:
        """The model as `sample` calls it: in one pass."""
        if self.model.embeds_guidance:
            context = context._replace(guidance=torch.full_like(context.fps, self.guide_scale))
        return self.denoiser(model, context)
