"""Timing on a noisy machine: the sides take turns, and each keeps its best time."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

Clock = Callable[[], float]


class Row(NamedTuple):
    """One line of the result."""

    work: str
    ours: str
    peer: str
    result: str
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {True: ", met", False: ", **missed**", None: ""}[self.met]
        return f"| {self.work} | {self.ours} | {self.peer} | {self.result} | {self.target}{verdict} |"


HEADER = "| Work | Cineloom | Peer | Result | Target |\n|---|---|---|---|---|"


def best_times(
    sides: Mapping[str, Callable[[], object]], rounds: int, clock: Clock = time.process_time
) -> dict[str, float]:
    """Each side's least seconds, after one round to warm up. By default the CPU time of all threads."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + rounds):
        for name, side in sides.items():
            started = clock()
            side()
            times[name].append(clock() - started)
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def speedup(work: str, ours: float, peer_name: str, peer: float, target: float | None = None) -> Row:
    row = Row(work, duration(ours), f"{peer_name}, {duration(peer)}", f"{peer / ours:.2f}x")
    return row if target is None else row._replace(target=f"{target:g}x", met=peer / ours >= target)


def skipped(work: str, peer_name: str, error: Exception) -> Row:
    cause = str(error).strip().partition("\n")[0].partition(". ")[0]
    return Row(work, "", peer_name, f"skipped: {cause}")


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
