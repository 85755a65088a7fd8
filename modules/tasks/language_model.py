"""Next-character prediction on running text, whose loss captioning shares."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ...utils.devices import to_device
from ...utils.errors import UserError
from ...utils.interfaces.training import Input, Task
from ...utils.registry import TASK
from ...utils.text import read_text
from ..models.text.characters import CharacterLM, opened

PADDING = -100
_FILE_NAME = re.compile(r"\S*/\S+|\S+\.[a-z]{3}")


@TASK.register_class("language_model")
class LanguageModelTask(Task):
    """A batch is a list of `bytes`. The loss is in nats per byte. `predict` continues each line.

    Args:
        max_tokens: how many bytes `predict` adds.
    """

    dataset_type = "TextDataset"
    fixed_calls = True

    def __init__(self, model: Any, data: Any, device: torch.device, max_tokens: PositiveInt = 100) -> None:
        if not isinstance(model, CharacterLM):
            raise UserError("model: the language_model task needs a CharacterLM")
        self.model, self.device, self.max_tokens = model, device, max_tokens
        if (length := data.dataset.get("length", 0)) > (positions := model.decoder.max_length):
            raise UserError(f"data.dataset.length: {length} is more than model.max_length, {positions}")

    def weight(self, batch: Sequence[bytes]) -> float:
        return sum(map(len, batch))

    def loss(self, model: nn.Module, batch: Sequence[bytes]) -> Tensor:
        return next_token_loss(model, [opened(text) for text in batch], self.device)

    def inputs(self, source: str | Path) -> list[Input]:
        """The lines of a file. A text that does not look like a file's name is one prompt."""
        if isinstance(source, str) and not (os.path.lexists(source) or _FILE_NAME.fullmatch(source)):
            return [Input(source, source)]
        return [Input(line, line) for line in read_text(Path(source)).split("\n") if line.strip()]

    def predict(self, model: Any, inputs: Sequence[Input], beams: int = 1) -> Iterator[str]:
        room = max(model.decoder.max_length - self.max_tokens, model.decoder.max_length // 2)
        for _, prompt in inputs:
            text = prompt.encode(errors="replace")
            start = torch.tensor([opened(text[max(0, len(text) - room) :])], device=self.device)
            yield from model.decoder.write(start, None, beams, self.max_tokens, 0.0)


def next_token_loss(
    logits_after: Callable[[Tensor], Tensor], rows: Sequence[Sequence[int]], device: torch.device
) -> Tensor:
    """The mean cross-entropy of every token but each row's first.

    Padding comes last, where a causal model never sees it, so no mask is needed.
    """
    length = max(map(len, rows))
    tokens = torch.tensor([[*row, *[PADDING] * (length - len(row))] for row in rows])
    tokens = to_device(tokens, device)
    logits = logits_after(tokens[:, :-1].clamp(min=0))
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten(), ignore_index=PADDING)
