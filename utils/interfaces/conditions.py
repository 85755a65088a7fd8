"""What a `CONDITION` is, and how a denoiser receives it."""

from typing import Any, NamedTuple

from torch import Tensor

from .base import Portable, lacking
from .data import Bucket


class Condition(Portable):
    """A `CONDITION`: something computed from a clip, which the model learns to follow.

    Called with pixels, `[batch, 3, frames, height, width]` in [-1, 1], it gives
    `[batch, channels, frames, height, width]`. A torch module is kept frozen, beside the model.
    """

    channels: int = 0
    is_vector = False  # it describes the whole clip, and is `[batch, channels]`
    on_latents = False  # it is called with the clip's latents, and gives a map of their size
    min_frames = 1  # a shorter clip trains without it

    def read(self, file: Any, bucket: Bucket) -> Any:
        """The clip `[frames, height, width, 3]` that stands for a user's file. Without this, the file's."""
        raise lacking(self, "read(file, bucket)")

    def from_file(self, file: Any, bucket: Bucket) -> Tensor:
        """Its value, where that is not computed as in training.

        Further parameters are files that the user names `NAME.parameter`.
        """
        raise lacking(self, "from_file(file, bucket)")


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
