"""What a `METRIC` is."""

from typing import Protocol

from torch import Tensor


class Metric(Protocol):
    """A `METRIC`: one number for the held-out clips. A torch module is frozen, and on the device when used.

    It may also have:

    - `summarise(rows) -> float`, given the rows of all clips in one order; without it, their mean;
    - `extractor` and `preprocessing`, texts that are recorded with each result;
    - `label`, the name to log it under in place of its type, unless the config gives another;
    - `best_mode`, `min` or `max`, to refuse a `checkpoint.best_mode` that would keep the worst;
    - `min_frames` and `min_samples`, below which it has no meaning.
    """

    def measure(
        self, *, real: Tensor, generated: Tensor, reconstructed: Tensor, captions: list[str]
    ) -> Tensor:
        """A row for each clip, `[batch, ...]`. Only the arguments that it names are made.

        Clips are `[batch, 3, frames, height, width]` in [-1, 1]: the held-out ones, the model's for their
        captions, and the held-out ones back from the autoencoder.
        """
