"""The memory that a rank has."""

import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil
import torch

HEADROOM = 0.06  # of a device or a machine, for fragmentation and for kernels' workspaces


class Budget(NamedTuple):
    """Bytes. Without a card, the device's are the host's."""

    on_cuda: bool
    device: float
    host: float = math.inf
    is_named: bool = False  # by `train.memory_gb`

    @classmethod
    def of(cls, memory_gb: float | None, device: torch.device, local_size: int = 1) -> Self:
        """For one of a machine's `local_size` ranks."""
        host = min(psutil.virtual_memory().total, host_limit()) / local_size
        if device.type != "cuda":
            return cls(False, memory_gb * 1e9 if memory_gb else host, is_named=bool(memory_gb))
        if memory_gb:
            return cls(True, memory_gb * 1e9, host, is_named=True)
        # What this process has cached from an earlier job is free to it.
        return cls(True, torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device), host)

    @classmethod
    def elsewhere(cls, memory_gb: float | None) -> Self:
        """For a card in another machine, of whose host nothing is known."""
        return cls(True, memory_gb * 1e9 if memory_gb else math.inf, is_named=bool(memory_gb))

    def usable(self, size: float) -> float:
        return size * (1 - HEADROOM)

    def excess(self, device: float, host: float) -> float:
        """Above 1, these needs do not fit."""
        return max(device / self.usable(self.device), host / self.usable(self.host))

    def times(self, factor: float) -> Self:
        return self._replace(device=factor * self.device, host=factor * self.host)


def host_limit() -> float:
    """The bytes that a container or a scheduler allows."""
    limit = math.inf
    with suppress(FileNotFoundError):  # not Linux
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition(":")[2].strip())
        for file in (folder / "memory.max" for folder in (group, *group.parents)):
            if file.is_file() and (text := file.read_text().strip()).isdecimal():
                limit = min(limit, int(text))
    return limit
