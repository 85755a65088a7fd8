"""The base classes of tasks and hooks, and what they may expect of the loop."""

import copy
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import Unusable, UserError
from .base import Component, lacking
from .data import Bucket, CachedDataset, Dataset
from .twins import KIND, Twin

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

    @property
    def patience(self) -> float:
        """`parallel.timeout`, in seconds."""

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and return its result on every rank."""


@dataclass(frozen=True)
class Frozen:
    """One of a task's networks that is not trained. Training puts it in eval mode.

    It starts from `init_from`, which takes what the config key does. Without that, a `copy.deepcopy` of
    the model starts from the model's initial weights, and any other network as it was built.
    """

    module: nn.Module
    init_from: str | os.PathLike[str] | None = None


@dataclass(frozen=True)
class Trained:
    """One of a task's networks that has an optimizer, a schedule, clipping and an EMA of its own.

    It starts as a `Frozen` one does. What is not given here is as in the recipe.
    """

    module: nn.Module
    init_from: str | os.PathLike[str] | None = None
    optimizer: Mapping[str, Any] = field(default_factory=dict)  # merged over the recipe's, as an override is
    schedule: Mapping[str, Any] = field(default_factory=dict)
    ema: float | None = None  # the decay; 0 keeps no average
    every: int = 1  # its turn: it is updated when the step is a multiple of this


class Input(NamedTuple):
    """One thing to predict for."""

    name: str  # as the user gave it: a path, or a line
    item: Any


class Stateful(Component):
    """Checkpoints keep rank 0's state, which may hold only tensors and Python's own plain types."""

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> Any:
        raise lacking(self, "load_state_dict(state)")


class Task(Stateful):
    """A `TASK`: what is trained, and on which loss. It needs `model` and `loss`.

    For `sample`, it needs `generate`; for `predict`, `inputs` and `predict`.
    """

    model: Any
    #: The only built-in data set whose batches it takes.
    dataset_type: ClassVar[str | None] = None
    #: It takes a `ClipBatch`, into which a data set that was written for VGen is converted.
    takes_clips: ClassVar[bool] = False
    #: A bucket's batches all have one shape, which `train.compile` can rely on.
    fixed_shapes = False
    #: Every batch calls the same blocks in the same order, so sharded ranks need not compare their calls.
    #: It counts if all sharded networks say so too. A subclass must repeat this promise.
    fixed_calls: ClassVar[bool] = False
    negative_prompt = ""  # what `sample` uses where it is given no prompt
    loss_part_names: Sequence[str] = ()
    loss_term_names: Sequence[str] = ()  # those that `checkpoint.best` may name, for a built-in loss

    def named_networks(self) -> Mapping[str, Trained | Frozen]:
        """Its networks beside `model`. An entry named `model` gives that one other settings."""
        return {}

    def twin(self, is_trained: bool) -> nn.Module:
        """A further network that starts as the model does, for `named_networks`. Only call it.

        Under LoRA it shares the model's base. `sample` and exports leave it out.
        """
        kind = vars(self.model).get(KIND, "copy")
        if kind == "copy":
            twin: nn.Module = copy.deepcopy(self.model)
        else:
            twin = Twin((lambda: self.model) if kind == "shared" else None)
        return twin if is_trained else twin.requires_grad_(False).eval()

    def check_data(self, dataset: Dataset) -> None:
        """Raise a `UserError` if it cannot train on this data set. Only training calls this."""

    def loss(self, model: Any, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """A scalar or a value per sample, or such terms by name, each of which is logged.

        Terms add up to the loss, unless one is named `loss`. A further parameter named `step` gets the number
        of updates made. In an evaluation, `model` and the task's networks are copies with the EMA weights.
        """
        raise lacking(self, "loss(model, batch)")

    def weight(self, batch: Any) -> float:
        """A micro-batch's share in its update, such as its token count."""
        return 1.0

    def encoded(self, batch: Any) -> Any:
        """The batch with the frozen encoders' work done, for `loss`. No randomness.

        Under `parallel.sequence` one rank of a group calls this, and sends the result to the others.
        """
        return batch

    def evaluate(self, model: Any, batches: Iterable[Any], world: Ranks) -> Mapping[str, float]:
        """Further results, given this rank's held-out batches."""
        return {}

    def loss_parts(self, model: Any, batch: Any) -> Mapping[str, Tensor]:
        """Further held-out losses, under `loss_part_names`."""
        return {}

    def clips_to_score(
        self, model: Any, batch: Any, bucket: Bucket, seeds: Sequence[int], wanted: Collection[str]
    ) -> Mapping[str, Any]:
        """The `wanted` inputs of `eval.metrics`. `by_teacher` is `generated`, from `generate_as_teacher`."""
        raise lacking(self, "clips_to_score(model, batch, bucket, seeds, wanted)")

    def example_inputs(self, bucket: Bucket, batch_size: int) -> tuple[Any, Any] | None:
        """The model's `(args, kwargs)` with the shapes of a micro-batch, for the memory estimate.

        That counts the activations of one such call for the model, and one for each trained twin or copy.
        """
        return None

    def release(self) -> None:
        """Free what a preview or an evaluation brought onto the device."""

    def can_cache(self, dataset: Dataset) -> bool:
        return False

    def cached(self, dataset: Any, store: Any) -> CachedDataset:
        """`dataset`, read through the store of `data.cache`."""
        raise lacking(self, "cached(dataset, store)")

    def encode(self, items: Iterable[Any]) -> None:
        """Add to the cache what that data set found lacking. A run ends with a call that has no items."""
        raise lacking(self, "encode(items)")

    def cache_texts(self, texts: Iterable[str]) -> None:
        """Add these texts to the cache, with any that the task itself brings. Its embedder may then go."""

    def generate(self, model: Any, prompts: Sequence[str], seeds: Sequence[int]) -> Any:
        """uint8 `[prompts, frames, height, width, 3]`. It gets those options of `sample` that it names."""
        raise lacking(self, "generate(model, prompts, seeds)")

    def generate_as_teacher(self, prompts: Sequence[str], seeds: Sequence[int], **options: Any) -> Any:
        """`generate`, by the model that this one learns from. `eval.metrics` are then held against it."""
        raise lacking(self, "generate_as_teacher(prompts, seeds, **options)")

    def reconstruct(self, frames: Tensor) -> Tensor:
        """Such clips as they come back from the autoencoder. `SideBySide` needs this and `generate`."""
        raise lacking(self, "reconstruct(frames)")

    def bucket_for(
        self, frames: int | None, size: tuple[int, int] | None, fps: float | None
    ) -> Bucket | None:
        """The shape to sample, or a `UserError`. None leaves it to the recipe's slots."""
        return None

    def read_conditions(self, named: Mapping[str, Any], bucket: Bucket) -> Mapping[str, Tensor]:
        """The `conditions` for `generate`, from the user's files."""
        raise UserError(f"conditions: the task {type(self).__name__} takes none")

    def inputs(self, source: str | Path) -> list[Input]:
        """What a file, a folder or a text holds."""
        raise lacking(self, "inputs(source)")

    def predict(self, model: Any, inputs: Sequence[Input]) -> Iterator[str | Unusable]:
        """For each input in order, its output or why it has none. It may take options by name."""
        raise lacking(self, "predict(model, inputs)")


Predicting = Task


class Start(NamedTuple):
    """What a `PRETRAIN` function may return, for the engine to apply once the model is sharded.

    The function is given `model`, and `has_weights`: whether a checkpoint or `init_from` supplies them.
    It freezes a parameter with `requires_grad_(False)`.
    """

    weights: Mapping[str, Tensor] = {}  # some of the state dict
    gradient_factors: Mapping[str, float] = {}  # by parameter name; they apply before clipping


class Training(Protocol):
    """The running loop, as a hook sees it."""

    cfg: Any  # read-only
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

    def trained_weights(self) -> dict[str, Tensor]:
        """The model's parameters without a LoRA's base: whole, on the CPU, with the EMA. All ranks call."""

    def inference_model(self) -> AbstractContextManager[nn.Module]:
        """A whole, unwrapped copy of the model in eval mode, with the EMA weights. All ranks enter."""

    def inference_task(self) -> AbstractContextManager[nn.Module]:
        """Such a copy, whose blocks are gathered as they are called, and which ends with the context.

        Meanwhile the task's attributes lead to such copies of all its networks.
        """


class Hook(Stateful):
    """A `HOOK`. It runs on every rank, and needs only the methods that it uses."""

    #: The packages that it imports. Their absence is reported before the run starts.
    requires: ClassVar[tuple[str, ...]] = ()

    def before_train(self, training: Training) -> None:
        """After a checkpoint has been restored, and before the first update."""

    def after_step(self, training: Training) -> None:
        """After each update, before it is logged and saved."""

    def after_log(self, training: Training, values: Mapping[str, float]) -> None:
        """On rank 0 alone, with each line of `metrics.jsonl`."""

    def before_save(self, training: Training) -> None:
        """Before each checkpoint is written."""

    def after_train(self, training: Training) -> None:
        """After the last checkpoint, also when a signal stopped the run."""

    def close(self) -> None:
        """At the very end, also after an error."""


class Picture(NamedTuple):
    frames: np.ndarray  # uint8 [frames, height, width, 3]
    fps: float
    caption: str


class LabelledPicture(Picture):
    """A picture whose columns get headings. Like any other, it unpacks into frames, fps and a caption."""

    columns: Sequence[tuple[str, int]] = ()  # from the left, each one's label and its width in pixels

    @classmethod
    def of(cls, panels: Sequence[tuple[str, np.ndarray]], fps: float, caption: str) -> Self:
        """Side by side, each under its label: uint8 clips `[frames, height, width, 3]`."""
        picture = cls(np.concatenate([frames for _, frames in panels], axis=2), fps, caption)
        picture.columns = [(label, frames.shape[2]) for label, frames in panels]
        return picture


class Visual(Protocol):
    """A `VISUAL`: a fixed list of pictures, which the ranks share out and draw at each preview."""

    def __len__(self) -> int: ...

    def render(self, model: nn.Module, index: int) -> Picture: ...
