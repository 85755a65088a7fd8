"""What the tasks that start from a trained model share: a frozen copy of it, and the way it sampled."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from ...utils.interfaces.training import Frozen, Trained
from ..diffusion.process import Sampler
from ..tasks.diffusion import DiffusionTask


class PostTraining(DiffusionTask):
    """`teacher` is the model as it was at the start.

    Args:
        teacher_guidance, teacher_steps, teacher_sampler: how the teacher samples. Unset, as the model does.
    """

    def __init__(
        self,
        teacher_guidance: NonNegativeFloat | None = None,
        teacher_steps: PositiveInt | None = None,
        teacher_sampler: Sampler | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.teacher = self.twin(is_trained=False)
        self.teacher_guidance = self.guide_scale if teacher_guidance is None else teacher_guidance

    def twin(self, is_trained: bool) -> nn.Module:
        """A further network that starts as the model does. Under LoRA it shares the model's base."""
        return copy.deepcopy(self.model)

    def named_networks(self) -> Mapping[str, Trained | Frozen]:
        return {"teacher": Frozen(self.teacher)}

    def generate_as_teacher(self, prompts: Sequence[str], seeds: Sequence[int], **options: Any) -> Tensor:
        """`generate`, by the teacher with its own guidance, sampler and steps."""
        return self.generate(self.teacher, prompts, seeds, guidance=self.teacher_guidance, **options)
