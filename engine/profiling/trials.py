"""Trial passes at any batch size, for their time and memory. All ranks make the same, and agree."""

import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import psutil
import torch

from ...utils.errors import UserError
from ...utils.interfaces.data import Bucket, Dataset, Pool, pools_of, slot_buckets
from ..data.loader import PROBE_ROWS, MicroBatch, usable_samples
from ..data.order import shuffled_rows
from ..distributed.shards import local
from ..loop.update import Updater
from ..memory.budget import host_limit
from ..optim.optimizers import state_bytes
from ..setup.plan import Stage
from .out_of_memory import is_out_of_memory
from .speed import quieten_profiler

DISTINCT_ROWS = 8  # a larger trial batch repeats them
USABLE_MEMORY = 0.85  # the rest is for fragmentation, and for batches that need more than the trial's


class Trials:
    def __init__(self, updater: Updater, dataset: Dataset, stage: Stage) -> None:
        self._updater, self._dataset, self._stage, self._world = updater, dataset, stage, updater.world
        pools: dict[int, list[Pool]] = {}
        for bucket in dict.fromkeys(slot_buckets(self._stage.data)):
            pools.setdefault(bucket.frames, []).extend(pools_of(dataset, bucket))
        self._samples = {frames: self._usable(found) for frames, found in pools.items()}
        self.frame_counts = list(pools)
        for frames, (_, rows) in self._samples.items():  # warms up; a full cache also spares the encoders
            for sample in range(len(rows) if self._stage.data.cache else 1):
                updater.rehearse(self._batch(frames, 1, first=sample))

    @cached_property
    def room(self) -> float:
        """The bytes that the passes may add, once the optimizer and a checkpoint have taken theirs."""
        device, copies = self._world.device, self._world.size // self._stage.mesh.shards
        trained, moments, limit = 0.0, 0.0, (self._stage.train.memory_gb or math.inf) * 1e9
        for own in self._updater.optimizations.values():
            trained += sum(local(parameter).nbytes for parameter in own.parameters)
            moments += state_bytes(own.network.optimizer or {}, own.network.module) / self._stage.mesh.shards
        if device.type == "cuda":
            torch.cuda.empty_cache()
            free: float = min(torch.cuda.mem_get_info(device)[0], limit - torch.cuda.memory_allocated(device))
        else:
            free = min(
                _free_host_memory() / self._world.local_size, limit - psutil.Process().memory_info().rss
            )
            free -= (2 * trained + moments) / copies
        # A trial starts without gradients, and an update's later micro-batches with all. DDP always has them.
        is_replicated = copies == self._world.size > 1
        gradients = trained * (self._stage.accumulation > 1 and not is_replicated)
        return min(self._world.gather(USABLE_MEMORY * free - moments - gradients))

    def memory(self, frames: int, size: int) -> float:
        """The most bytes that the passes add. It is infinite if any rank runs out of memory."""
        # Shards and slices need each other for every block, so they cannot go on when one of them fails.
        is_joint = self._stage.mesh.shards > 1 or self._stage.mesh.sequence > 1
        passes = partial(self._updater.rehearse, self._batch(frames, size), exchange=is_joint)
        try:
            added: float = added_memory(passes, self._world.device)
        except RuntimeError as error:
            if is_joint or size == 1 or not is_out_of_memory(error):
                raise
            added = math.inf
        if added == math.inf:
            gc.collect()  # the failed passes' tensors may lie in cycles
        return max(self._world.gather(added))

    def times(self, sizes: Mapping[int, int], rounds: int) -> dict[int, float]:
        """Seconds for each frame count. Loading counts where no workers do it meanwhile."""
        seconds: dict[int, list[float]] = {frames: [] for frames in sizes}
        has_workers = self._stage.data.num_workers > 0
        ready = {frames: self._batch(frames, size) for frames, size in sizes.items() if has_workers}
        for _, (frames, size) in itertools.product(range(rounds), sizes.items()):
            started = self._now()
            self._updater.rehearse(ready.get(frames) or self._batch(frames, size))
            seconds[frames].append(self._now() - started)
        mine = {frames: statistics.median_low(times) for frames, times in seconds.items()}
        everyone = self._world.gather(mine)
        return {frames: statistics.fmean(theirs[frames] for theirs in everyone) for frames in sizes}

    def _now(self) -> float:
        if self._world.device.type != "cpu":
            torch.get_device_module(self._world.device).synchronize()
        return time.perf_counter()

    def _usable(self, pools: list[Pool]) -> tuple[Bucket, list[int]]:
        """A few rows that load, of the largest bucket that has any. Training names those that do not."""
        buckets = {pool.bucket for pool in pools}
        for bucket in sorted(buckets, key=lambda b: (-b.frames * b.width * b.height, b)):
            rows = shuffled_rows([pool for pool in pools if pool.bucket == bucket], self._stage.seed)
            usable = (row for row, _ in self._load(itertools.islice(rows, PROBE_ROWS), bucket))
            found: list[int] = self._world.on_main(partial(list, itertools.islice(usable, DISTINCT_ROWS)))
            if found:
                return bucket, found
        raise UserError(
            f"data.batch_sizes: no sample of {pools[0].bucket.frames} frames loads, to measure with"
        )

    def _load(self, rows: Iterable[int], bucket: Bucket) -> Iterator[tuple[int, Any]]:
        return usable_samples(self._dataset, rows, bucket, lambda row: self._stage.seed, [])

    def _batch(self, frames: int, size: int, first: int = 0) -> MicroBatch:
        bucket, usable = self._samples[frames]
        rows = list(itertools.islice(itertools.cycle(usable), first, first + size))
        if self._stage.data.num_workers:  # nothing times the loading, so each row is read once
            loaded = dict(self._load(set(rows), bucket))
            samples = [loaded[row] for row in rows]
        else:
            samples = [sample for _, sample in self._load(rows, bucket)]
        return MicroBatch(0, bucket, rows, self._dataset.collate(samples))


def added_memory(action: Callable[[], object], device: torch.device) -> int:
    """The most bytes of tensors that `action` holds at once, beyond those that were there."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    quieten_profiler()
    with torch.autograd.profiler.profile(profile_memory=True) as trace:
        action()
    assert trace.kineto_results is not None
    changes = [(e.start_ns(), e.nbytes()) for e in trace.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate((size for _, size in sorted(changes)), initial=0))


def _free_host_memory() -> float:
    return min(psutil.virtual_memory().available, host_limit() - psutil.Process().memory_info().rss)
