"""What previews show."""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ..utils.errors import UserError
from ..utils.interfaces.base import implements
from ..utils.interfaces.training import LabelledPicture, Picture, Task
from ..utils.registry import VISUAL
from ..utils.seeding import derive_seed
from .tasks.diffusion import DiffusionTask
from .tasks.diffusion.generation import FIRST

log = logging.getLogger(__name__)

Input = Literal["y", "fps"]


@VISUAL.register_class()
class SideBySide:
    """A sample for each of `preview.prompts`; then real clips, each beside its reconstruction and a sample.

    With `conditions`, a further sample follows for each, which is given that one of the real clip. So does
    one from the first frame, for a model that works with and without it. Each column is labelled.

    Args:
        count: how many real clips.
        steps, guide_scale: in place of the diffusion's and the task's own.
        noise_offset: the strength of offset noise in the starting noise.
        inputs: one sample for each list, from the same noise, in which the model gets only the text (`y`)
            and the frame rate (`fps`) that the list names. Unset, there is one sample with both.
        first_frame: the picture that the samples of `preview.prompts` start with. Without one, a model that
            needs a picture gets the first frame of the first real clip.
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
        first_frame: str | None = None,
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
        self._given: dict[str, Any] = {}
        if first_frame is not None:
            if not prompts:
                raise UserError("preview.first_frame: is for preview.prompts, and there are none")
            try:
                self._given["conditions"] = task.read_conditions(
                    {FIRST: first_frame}, task.bucket_for(None, None, None)
                )
            except UserError as error:
                raise UserError(f"preview.first_frame: {error}") from error

    def __len__(self) -> int:
        return len(self._prompts) + self._count

    def render(self, model: nn.Module, index: int) -> Picture:
        task, seed = self._task, derive_seed(self._seed, "preview noise", index)
        if index >= len(self._prompts):
            batch, bucket = self._examples(index - len(self._prompts))
            caption, real = batch["caption"][0], batch.get("video")  # a list of prompts has no clips
            options = {"frames": bucket.frames, "size": (bucket.width, bucket.height), "fps": bucket.fps}
        else:
            caption, real, options = self._prompts[index], None, dict(self._given)
            bucket = task.bucket_for(None, None, None)
        panels = [] if real is None else [("real", real), ("reconstruction", task.reconstruct(real))]
        is_ours = isinstance(task, DiffusionTask)
        if is_ours and task.needs_picture(bucket.frames) and "conditions" not in options:
            clip = self._examples(0)[0]["video"] if real is None else real
            options["conditions"] = task.read_conditions({FIRST: clip[0, 0].numpy()}, bucket)
        panels += [self._sample(model, caption, seed, inputs, options) for inputs in self._inputs]
        if real is not None and is_ours:
            further = [
                {name: task.conditioning.of_clip(name, real)}
                for name in task.conditioning.usable(bucket.frames)
            ]
            if (use := task.model.opening_use) and use.is_kept and bucket.frames > 1:
                further.insert(0, {FIRST: real[:, 0]})
            for given in further:
                conditions = {"conditions": options.get("conditions", {}) | given}
                panels.append(self._sample(model, caption, seed, self._inputs[0], options | conditions))
        return LabelledPicture.of([(label, clips[0].numpy()) for label, clips in panels], bucket.fps, caption)

    def _sample(
        self, model: nn.Module, caption: str, seed: int, inputs: Collection[str], shape: dict[str, Any]
    ) -> tuple[str, Tensor]:
        """Its label, and the sample."""

        def without_fps(x: Tensor, t: Tensor, fps: Tensor | None = None, **others: Any) -> Any:
            return model(x, t, **others)

        prompt = caption if "y" in inputs else self._task.negative_prompt
        sample: Tensor = self._task.generate(
            model if "fps" in inputs else without_fps, [prompt], [seed], **shape, **self._options
        )
        return _label(inputs, shape.get("conditions", {})), sample


def _label(inputs: Collection[str], conditions: Collection[str]) -> str:
    """What a sample was given beyond the text and the frame rate, and which of those it lacked."""
    lacking = [word for name, word in (("y", "text"), ("fps", "fps")) if name not in inputs]
    label = f"sample with {' and '.join(conditions)}" if conditions else "sample"
    return f"{label} without {' or '.join(lacking)}" if lacking else label
