"""Shares jobs among the ranks, and each rank's among its decoder processes."""

import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, TypeVar

from ...engine.distributed.world import World
from ...engine.signals import stop_requested
from ...utils.errors import RunError, Unusable
from ...utils.logs import progress_bar
from ...utils.media.decoder import Decoder

Result = TypeVar("Result")
Job = tuple[Any, ...]
"""A media file, and the further arguments of a function that `Decoder.call` takes."""


class Crew:
    def __init__(self, world: World, workers: int) -> None:
        self.world, self._decoders = world, [Decoder() for _ in range(workers)]

    def close(self) -> None:
        for decoder in self._decoders:
            decoder.close()

    def run(
        self, label: str, unit: str, function: Callable[..., Result], jobs: Sequence[Job]
    ) -> list[Result | Unusable]:
        """Each job's result, or why its file failed. A collective, for which all ranks give the same jobs."""
        world, own = self.world, {}
        numbers = range(world.rank, len(jobs), world.size)
        with progress_bar(label, len(numbers), unit, show=world.is_main and bool(jobs)) as bar:
            for number, result in self._finished(function, ((number, jobs[number]) for number in numbers)):
                own[number] = result
                bar.update()
        results = {number: result for part in world.gather(own) for number, result in part.items()}
        return [results[number] for number in range(len(jobs))]

    def _finished(
        self, function: Callable[..., Result], jobs: Iterator[tuple[int, Job]]
    ) -> Iterator[tuple[int, Result | Unusable]]:
        idle = queue.SimpleQueue[Decoder]()
        for decoder in self._decoders:
            idle.put(decoder)

        def work(number: int, job: Job) -> tuple[int, Result | Unusable]:
            decoder = idle.get()
            try:
                return number, decoder.call(function, *job)
            except Unusable as error:
                return number, type(error)(error.kind, error.detail)  # without its traceback
            finally:
                idle.put(decoder)

        running: set[Future[tuple[int, Result | Unusable]]] = set()
        with ThreadPoolExecutor(len(self._decoders)) as pool:
            try:
                while running := running | {
                    pool.submit(work, *job) for job in islice(jobs, len(self._decoders) - len(running))
                }:
                    done, running = wait(running, 0.2, FIRST_COMPLETED)
                    stop_if_asked()
                    yield from (future.result() for future in done)
            finally:
                while running:  # A job that has only just begun may start its decoder again.
                    self.close()
                    running = wait(running, 0.2).not_done


def stop_if_asked() -> None:
    if stop_requested():
        raise RunError("stopped on request. The same command continues from here")
