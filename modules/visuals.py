"""What previews show."""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ..utils.interfaces.base import implements
from ..utils.interfaces.training import Picture, Task
from ..utils.registry import VISUAL
from ..utils.seeding import derive_seed
from .tasks.diffusion import DiffusionTask

log = logging.getLogger(__name__)

Input = Literal["y", "fps"]


@VISUAL.register_class()
class SideBySide:
    """A sample for each of `preview.prompts`; then real clips, each beside its reconstruction and a sample.

    With `conditions`, a further sample follows for each, which is given that one of the real clip.

    Args:
        count: how many real clips.
        steps, guide_scale: in place of the diffusion's and the task's own.
        noise_offset: the strength of offset noise in the starting noise.
        inputs: one sample for each list, from the same noise, in which the model gets only the text (`y`)
            and the frame rate (`fps`) that the list names. Unset, there is one sample with both.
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
        noise_offset: NonNegativeFloat = 0.0,
        inputs: Annotated[list[list[Input]], Field(min_length=1)] | None = None,
    ) -> None:
        if not (implements(Task.adapt(task).generate) and implements(task.reconstruct)):
            log.warning("There are no previews, since SideBySide needs a diffusion task")
            prompts, count = (), 0
        self._task, self._prompts, self._examples = task, prompts, examples
        self._seed, self._count = seed, count
        self._inputs = inputs or [["y", "fps"]]
        self._options = {"steps": steps, "guidance": guide_scale}
        if noise_offset:
            self._options["noise_offset"] = noise_offset

    def __len__(self) -> int:
        return len(self._prompts) + self._count

    def render(self, model: nn.Module, index: int) -> Picture:
        if index < len(self._prompts):
            caption, panels, shape = self._prompts[index], [], {}
            fps = self._task.bucket_for(None, None, None).fps
        else:
            batch, (frames, fps, width, height) = self._examples(index - len(self._prompts))
            caption, panels = batch["caption"][0], [batch["video"], self._task.reconstruct(batch["video"])]
            shape = {"frames": frames, "size": (width, height), "fps": fps}
        seed = derive_seed(self._seed, "preview noise", index)
        panels += [self._sample(model, caption, seed, inputs, shape) for inputs in self._inputs]
        if shape and isinstance(self._task, DiffusionTask):
            for name in self._task.conditioning.usable(frames):
                given = {"conditions": {name: self._task.conditioning.of_clip(name, panels[0])}}
                panels.append(self._sample(model, caption, seed, self._inputs[0], shape | given))
        return Picture(torch.cat(panels, dim=3)[0].numpy(), fps, caption)

    def _sample(
        self, model: nn.Module, caption: str, seed: int, inputs: Collection[str], shape: dict[str, Any]
    ) -> Tensor:
        def without_fps(x: Tensor, t: Tensor, fps: Tensor | None = None, **others: Any) -> Any:
            return model(x, t, **others)

        prompt = caption if "y" in inputs else self._task.negative_prompt
        sample: Tensor = self._task.generate(
            model if "fps" in inputs else without_fps, [prompt], [seed], **shape, **self._options
        )
        return sample
