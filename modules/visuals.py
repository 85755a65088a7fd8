"""What previews show."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import nn

from ..utils.errors import UserError
from ..utils.interfaces.training import Picture
from ..utils.registry import VISUAL
from ..utils.seeding import derive_seed


@VISUAL.register_class()
class SideBySide:
    """A sample for each of `preview.prompts`; then real clips, each beside its reconstruction and a sample.

    Args:
        count: how many real clips.
        steps, guide_scale: in place of the diffusion's and the task's own.
    """

    def __init__(
        self,
        task: Any,
        prompts: Sequence[str],
        examples: Callable[[int], Any],
        seed: int,
        count: NonNegativeInt = 4,
        steps: PositiveInt | None = None,
        guide_scale: NonNegativeFloat | None = None,
    ) -> None:
        if not (hasattr(task, "generate") and hasattr(task, "reconstruct")):
            raise UserError("preview.type: SideBySide needs a diffusion task; set preview.every=0")
        self._task, self._prompts, self._examples, self._seed, self._count = (
            task,
            prompts,
            examples,
            seed,
            count,
        )
        self._options = {"steps": steps, "guidance": guide_scale}

    def __len__(self) -> int:
        return len(self._prompts) + self._count

    def render(self, model: nn.Module, index: int) -> Picture:
        seeds = [derive_seed(self._seed, "preview noise", index)]
        if index < len(self._prompts):
            sample = self._task.generate(model, [self._prompts[index]], seeds, **self._options)
            return Picture(
                sample[0].numpy(), self._task.bucket_for(None, None, None).fps, self._prompts[index]
            )
        batch, (frames, fps, width, height) = self._examples(index - len(self._prompts))
        sample = self._task.generate(
            model, batch["caption"], seeds, frames=frames, size=(width, height), fps=fps, **self._options
        )
        panels = torch.cat([batch["video"], self._task.reconstruct(batch["video"]), sample], dim=3)
        return Picture(panels[0].numpy(), fps, batch["caption"][0])
