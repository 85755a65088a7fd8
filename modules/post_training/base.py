"""What the tasks that start from a trained model share: a frozen twin of it, and the way it sampled."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, StrictBool
from torch import Tensor

from ...utils.config.specs import SELECTORS
from ...utils.errors import UserError
from ...utils.interfaces.base import attributes
from ...utils.interfaces.training import Frozen, Trained
from ...utils.registry import SAMPLER
from ..diffusion.process import Process, Sampler
from ..tasks.diffusion import DiffusionTask

Spacing = dict[
    Literal["sample_shift", "even_steps", "last_sigma", "clamp"], StrictBool | PositiveFloat | None
]


class PostTraining(DiffusionTask):
    """`teacher` is the model as it was at the start.

    Args:
        teacher_guidance, teacher_steps, teacher_sampler: how the teacher samples. Unset, as its run or its
            pipeline did, and without `model.type: auto` as the model does.
        teacher_sampling: those of `diffusion`'s `sample_shift`, `even_steps`, `last_sigma` and `clamp` that
            have other values for the teacher.
    """

    fixed_calls = False

    def __init__(
        self,
        teacher_guidance: NonNegativeFloat | None = None,
        teacher_steps: PositiveInt | None = None,
        teacher_sampler: Sampler | None = None,
        teacher_sampling: Spacing | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.teacher = self.twin(is_trained=False)
        self.teacher_guidance = self.guide_scale if teacher_guidance is None else teacher_guidance
        self._teachers_diffusion = _sampling_with(
            self.diffusion, teacher_steps, teacher_sampler, teacher_sampling or {}
        )

    @classmethod
    def adjusted_defaults(cls, defaults: dict[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
        """What `recipe`, which has not been validated yet, gets from its run or its pipeline."""
        return defaults

    def named_networks(self) -> Mapping[str, Trained | Frozen]:
        return {"teacher": Frozen(self.teacher)}

    def generate_as_teacher(self, prompts: Sequence[str], seeds: Sequence[int], **options: Any) -> Tensor:
        """`generate`, by the teacher with its own guidance, sampler and steps."""
        as_teacher = copy.copy(self)
        as_teacher.diffusion, as_teacher.guide_scale = self._teachers_diffusion, self.teacher_guidance
        return as_teacher.generate(self.teacher, prompts, seeds, **options)


def _sampling_with(diffusion: Any, steps: int | None, sampler: Sampler | None, spacing: Spacing) -> Any:
    """The same process, which samples in this way."""
    if not (steps or sampler or spacing):
        return diffusion
    if not isinstance(diffusion, Process):
        raise UserError("diffusion: the teacher's sampling needs GaussianDiffusion or FlowMatching")
    if unknown := spacing.keys() - attributes(diffusion).keys():
        raise UserError(f"task.teacher_sampling: {type(diffusion).__name__} has no {min(unknown)}")
    other = copy.copy(diffusion)
    attributes(other).update(spacing.items(), sample_steps=steps or diffusion.sample_steps)
    if sampler is not None:
        other.sampler = {"type": sampler} if isinstance(sampler, str) else dict(sampler)
        SAMPLER.check(other.sampler, "task.teacher_sampler", SELECTORS[SAMPLER.key].offered)
    if other.sample_steps > other.num_timesteps:
        raise UserError(f"task.teacher_steps: should be at most {other.num_timesteps}, got {steps}")
    return other
