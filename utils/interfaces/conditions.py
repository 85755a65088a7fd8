"""What a `CONDITION` is, and how a denoiser receives it."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Condition(Protocol):
    """A `CONDITION`: something computed from a clip, which the model learns to follow.

    A torch module is kept frozen, beside the model. A condition may also have:

    - `is_vector = True`, if it describes the whole clip and is `[batch, channels]`;
    - `on_latents = True`, to be called with the clip's latents, and give a map of their size;
    - `min_frames`, below which a clip trains without it;
    - `read(file, bucket)`, giving the clip `[frames, height, width, 3]` that stands for a user's file;
    - `from_file(file, bucket, ...)`, giving its value, where that is not computed as in training.
      Its further parameters are files that the user names `NAME.parameter`.
    """

    channels: int

    def __call__(self, pixels: Tensor) -> Tensor:
        """`[batch, 3, frames, height, width]` in [-1, 1] to `[batch, channels, frames, height, width]`."""


class Chosen(NamedTuple):
    """A task that names `conditions` is given one of these for each name."""

    condition: Any
    p_drop: float


class ConditionShape(NamedTuple):
    """A model that names `conditions` is built with one of these for each name."""

    channels: int
    #: How many of its frames, and of its pixels along a side, make one latent's. None for a vector.
    compression: tuple[int, int] | None


class Given(NamedTuple):
    """Its forward pass then gets one of these for each condition that some sample has."""

    values: Tensor  # [len(rows), channels, ...]
    rows: Tensor  # the places of those samples in the batch
