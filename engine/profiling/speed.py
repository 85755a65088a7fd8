"""What an update cost, for the metrics."""

import os
import resource
import sys
from collections.abc import Mapping

import torch

from ..distributed.world import World

#: Averaged over updates, these count each by its time.
RATES = ("samples_per_s", "tflop_per_s", "data_wait")
#: What differs between two runs that are otherwise the same.
MEASURED = ("step_s", "peak_memory_gb", *RATES)


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: by tensors on a CUDA device, and otherwise by the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def quieten_profiler() -> None:
    """Its library would announce each start and stop, and report the lack of a GPU as an error."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def rank_costs(flops: int, waited: float, world: World) -> dict[str, float]:
    """To be summed over the ranks. Each has a place of its own for its memory, whose highest counts."""
    memory = dict.fromkeys(_memory_keys(world), 0.0)
    memory[f"memory {world.rank}"] = peak_memory(world.device) / 1e9
    return {"tflop": flops / 1e12, "waited": waited} | memory


def speed_metrics(totals: Mapping[str, float], seconds: float, world: World) -> dict[str, float]:
    return {
        "step_s": seconds,
        "samples_per_s": totals["samples"] / seconds,
        "tflop_per_s": totals["tflop"] / world.size / seconds,
        "data_wait": min(1.0, totals["waited"] / world.size / seconds),
        "peak_memory_gb": max(totals[key] for key in _memory_keys(world)),
    }


def _memory_keys(world: World) -> list[str]:
    return [f"memory {rank}" for rank in range(world.size)]
