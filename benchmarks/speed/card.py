"""What a row measures on a card, and how it is printed."""

import re
import time
from typing import NamedTuple

import torch

from .timing import best_times

#: The maker's figures for dense bf16, in TFLOP/s. The first whose words are in the card's name counts.
PEAK_RATES = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
COLUMNS = ["Seconds", "TFLOP/s", "Of the peak rate", "Peak GB", "Estimate GB", "Notes"]


class Reading(NamedTuple):
    """Of one update."""

    seconds: float
    flops: float  # without what is recomputed
    peak: int  # the most bytes that tensors held on the card
    estimate: float | None = None
    notes: str = ""

    def cells(self, peak_rate: float) -> list[str]:
        rate, estimate = self.flops / self.seconds / 1e12, ""
        if self.estimate is not None:
            estimate = f"{self.estimate / 1e9:.3g} ({self.estimate / self.peak - 1:+.0%})"
        figures = [f"{self.seconds:.3g}", f"{rate:.3g}", f"{rate / peak_rate:.0%} of {peak_rate:.3g}"]
        return [*figures, f"{self.peak / 1e9:.3g}", estimate, self.notes]


def peak_rate(tiny: bool) -> float:
    """In TFLOP/s. For a card that is not listed, the rate of a large bf16 product."""
    card = torch.cuda.get_device_name()
    if listed := [rate for name, rate in PEAK_RATES.items() if re.search(rf"\b{name}\b", card)]:
        return listed[0]
    side = 256 if tiny else 8192
    square = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
    sides = {"product": lambda: (square @ square)[0, 0].item()}
    return 2 * side**3 / best_times(sides, rounds=5, clock=time.perf_counter)["product"] / 1e12
