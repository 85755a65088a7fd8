"""A task's loss, as named scalars."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...utils.errors import UserError
from ...utils.interfaces.training import Task
from ..profiling.speed import MEASURED

TAKEN = ("step", "lr", "grad_norm", *MEASURED)


class Loss:
    def __init__(self, task: Task) -> None:
        self._task: Any = task
        self._knows_step = "step" in inspect.signature(task.loss).parameters

    def __call__(self, model: Any, batch: Any, step: int) -> dict[str, Tensor]:
        """The mean of each term, and the whole under `loss`."""
        result = self._task.loss(model, batch, **{"step": step} if self._knows_step else {})
        if isinstance(result, Tensor):
            return {"loss": result.float().mean()}
        if not (isinstance(result, Mapping) and result):
            raise UserError(f"task: its loss should give a tensor or a dict of them, not {result!r:.60}")
        terms = {}
        for name, value in result.items():
            if not isinstance(name, str) or name in TAKEN or name.startswith(("val_", "lr_", "grad_norm_")):
                raise UserError(f"task: the metrics cannot have a loss term named {name!r}; choose another")
            if not isinstance(value, Tensor | float | int):
                raise UserError(f"task: the loss term '{name}' should be a tensor, not {value!r:.60}")
            terms[name] = torch.as_tensor(value).float().mean()
        return terms if "loss" in terms else {"loss": sum(terms.values(), torch.zeros(()))} | terms
