"""What a run and a published captioner have in common: they give a text for each input."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.errors import Unusable, UserError
from ..utils.interfaces.training import Input

Source = str | os.PathLike[str]


class Predictor(ABC):
    def predict(
        self,
        inputs: Source | Iterable[Source],
        *,
        beams: int | None = None,
        mask: Source | np.ndarray | None = None,
        prompt: str | None = None,
        frames: int | None = None,
    ) -> list[str]:
        """A caption for each picture or video, or the form for each line to inflect.

        An input is a file, a folder or, for inflection, a line. `mask` is for BLIP: a picture or a 2D array
        of any size, which is dark or false where the model is not to look. `prompt` and `frames` are for a
        published video-language model: what it is asked, and how many frames of each video it sees.
        """
        sources = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
        found = [item for source in sources for item in self.inputs(source)]
        made, outputs = self.outputs(found, beams=beams, mask=mask, prompt=prompt, frames=frames), []
        for item, output in zip(found, made, strict=True):
            if isinstance(output, Unusable):
                raise UserError(f"{item.name}: {output}")
            outputs.append(output)
        return outputs

    def inputs(self, source: Source) -> list[Input]:
        """What `source` holds for `outputs`."""
        if not isinstance(source, str | os.PathLike):
            raise UserError(f"inputs: each should be a path or a text, got {type(source).__name__}")
        return self._inputs(source if isinstance(source, str) else Path(source))

    def outputs(self, inputs: Sequence[Input], **options: Any) -> Iterator[str | Unusable]:
        """Each input's output as soon as it is made, or why it has none. An option of None is not set."""
        options = {name: value for name, value in options.items() if value is not None}
        if options.get("beams", 1) < 1:
            raise UserError(f"beams: should be 1 or more, got {options['beams']}")
        yield from self._outputs(inputs, options)

    @abstractmethod
    def _inputs(self, source: str | Path) -> list[Input]: ...

    @abstractmethod
    def _outputs(self, inputs: Sequence[Input], options: dict[str, Any]) -> Iterator[str | Unusable]:
        """It refuses the options that it does not have."""
