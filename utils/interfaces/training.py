"""What the loop expects of tasks, hooks and previews, and what they may expect of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import Unusable

T = TypeVar("T")


class Ranks(Protocol):
    """The processes of a job. Every rank must make the same calls in the same order."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def is_main(self) -> bool: ...

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and return its result on every rank."""


class Task(Protocol):
    """A `TASK`: what is trained, and on which loss.

    It may also have:

    - `weight(batch) -> float`, a micro-batch's share in its update, such as its token count;
    - `evaluate(model, batches, world) -> dict[str, float]`, given this rank's validation batches;
    - `loss_parts(model, batch) -> dict[str, Tensor]`, further held-out losses, and `loss_part_names`;
    - `clips_to_score(model, batch, bucket, seeds, wanted)`, the inputs of `eval.metrics`;
    - `state_dict()` and `load_state_dict(state)`, for plain containers and tensors;
    - `can_cache(dataset)`, `cached(dataset, store)` and `encode(items)`, for `data.cache`;
    - `dataset_type`, the only built-in data set whose batches it takes;
    - `fixed_shapes = True`, if a bucket's batches all have one shape, for `train.compile`;
    - `release()`, to free what a preview brought onto the device;
    - `example_inputs(bucket, batch_size) -> (args, kwargs)`, for the memory estimate;
    - `generate(model, prompts, ...)`, for `sample`;
    - `inputs(source)` and `predict(model, inputs, ...)`, for `predict`, as in `Predicting`.
    """

    model: nn.Module

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The loss, as a scalar or per sample. Call `model`, which is `self.model` wrapped for the ranks."""


class Input(NamedTuple):
    """One thing to predict for."""

    name: str  # as the user gave it: a path, or a line
    item: Any


class Predicting(Task, Protocol):
    """A task that `predict` can run."""

    def inputs(self, source: str | Path) -> list[Input]:
        """What a file, a folder or a text holds."""

    def predict(self, model: nn.Module, inputs: Sequence[Input]) -> Iterator[str | Unusable]:
        """For each input in order, its output or why it has none. It may take options by name."""


class Start(NamedTuple):
    """What a `PRETRAIN` function may return, for the engine to apply once the model is sharded.

    The function is given `model`, and `has_weights`: whether a checkpoint or `init_from` supplies them.
    It freezes a parameter with `requires_grad_(False)`.
    """

    weights: Mapping[str, Tensor] = {}  # some of the state dict
    gradient_factors: Mapping[str, float] = {}  # by parameter name; they apply before clipping


class Training(Protocol):
    """The running loop, as a hook sees it."""

    cfg: Any
    task: Task
    run_dir: Path
    total_steps: int
    metrics: dict[str, float]  # of the update just made; what a hook adds is logged too

    @property
    def world(self) -> Ranks: ...

    @property
    def step(self) -> int:
        """The number of updates made."""

    def due(self, every: int | Literal["epoch"]) -> bool:
        """Whether the update just made ends such an interval, or the run. Never, for 0."""

    def inference_model(self) -> AbstractContextManager[nn.Module]:
        """A whole, unwrapped copy of the model in eval mode, with the EMA weights. All ranks enter."""


class Hook(Protocol):
    """A `HOOK`. It runs on every rank, and needs only the methods that it uses.

    With `state_dict()` and `load_state_dict(state)`, rank 0's state is kept in checkpoints.
    """

    def before_train(self, training: Training) -> None: ...

    def after_step(self, training: Training) -> None:
        """After each update, before it is logged and saved."""

    def after_log(self, training: Training, values: Mapping[str, float]) -> None:
        """On rank 0 alone, with each line of `metrics.jsonl`."""

    def after_train(self, training: Training) -> None:
        """After the last checkpoint, also when a signal stopped the run."""

    def close(self) -> None:
        """At the very end, also after an error."""


class Picture(NamedTuple):
    frames: np.ndarray  # uint8 [frames, height, width, 3]
    fps: float
    caption: str


class Visual(Protocol):
    """A `VISUAL`: a fixed list of pictures, which the ranks share out and draw at each preview."""

    def __len__(self) -> int: ...

    def render(self, model: nn.Module, index: int) -> Picture: ...
