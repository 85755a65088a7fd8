"""What a `METRIC` is."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

from .base import Component


class Metric(Component):
    """A `METRIC`: one number for the held-out clips. A torch module is frozen, and on the device when used.

    `measure` gives a row for each clip, `[batch, ...]`. It names what it needs of `real`, `generated`,
    `resampled`, `reconstructed` and `captions`, and only those are made. Clips are `[batch, 3, frames,
    height, width]` in [-1, 1]: the held-out ones, the model's for their captions, the model's again from
    other seeds, and the first back from the autoencoder.
    """

    measure: Callable[..., Tensor]
    extractor = preprocessing = "none"  # texts that are recorded with each result
    label: str | None = None  # logged in place of its type, unless the config gives a name
    best_mode: Literal["min", "max"] | None = None  # refuses a `checkpoint.best_mode` that keeps the worst
    min_frames = min_samples = 1  # below these it has no meaning
    #: It falls towards 0 as a model collapses, so far less than the teacher's value gets a warning.
    #: Any caption shows that, so a run without held-out rows measures it on training captions.
    shows_collapse = False

    def summarise(self, rows: Tensor) -> float:
        """The result, from the rows of all clips in one order."""
        return float(rows.double().mean())
