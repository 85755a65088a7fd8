"""The processes of a job, and the few collectives that the engine needs."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...utils.config.schema import Parallel
from ...utils.errors import UserError
from ...utils.logs import FROM_ANY_RANK

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """One rank's view of the job. With one rank there is no process group, and nothing is sent."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # ranks on this machine
    timeout: timedelta | None = None  # for a new process group. The watchdog enforces `parallel.timeout`.
    patience: float = Parallel.model_fields["timeout"].default  # `parallel.timeout`, in seconds
    _warned: set[str] = field(default_factory=set, repr=False, compare=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """Add up `values` over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give `tensors` rank 0's values, in place, with one message for each dtype."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors) if self.size > 1 else ():
            alike = [tensor.detach() for tensor in tensors if tensor.dtype == dtype]
            dist.broadcast(flat := torch.cat([tensor.flatten() for tensor in alike]), src=0)
            for tensor, values in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
                tensor.copy_(values.view(tensor.shape))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and return its result on every rank."""
        box: list[Any] = [action() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        result: T = box[0]
        return result

    def warn_once(self, message: str) -> None:
        """Show a warning once in the job, whichever ranks have cause for it. It is no collective."""
        if message in self._warned:
            return
        self._warned.add(message)
        group = dist.group.WORLD
        is_first = group is None or group.get_group_store().add(f"warned/{message!a}", 1) == 1
        level = logging.WARNING if is_first else logging.DEBUG  # so rank 0 has it in its log file too
        log.log(level, "%s", message, extra={FROM_ANY_RANK: is_first})


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """The device that the config's `device` gives to this rank."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = next(kind for kind, present in available.items() if present) if name == "auto" else name
    if not available[kind]:
        raise UserError(f"device: '{kind}' is not available on this machine")
    if kind != "cuda":
        return torch.device(kind)
    if local_rank >= torch.cuda.device_count():
        raise UserError(
            f"parallel.nproc: {local_rank + 1} processes need a GPU each, "
            f"and this machine has {torch.cuda.device_count()}"
        )
    return torch.device("cuda", local_rank)
