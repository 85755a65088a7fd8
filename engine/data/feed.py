"""Gives a rank its micro-batches."""

import sys
from collections.abc import Generator
from contextlib import closing

from ..distributed.sequence.turns import in_turns
from ..loop.update import Updater
from ..precision import autocast
from ..setup.plan import Stage
from .loader import MicroBatch, MicroBatches
from .workers import Workers


def feed(source: MicroBatches, stage: Stage, updater: Updater, start: int) -> Generator[MicroBatch]:
    """This rank's, from micro-batch `start` on. With a sequence axis, taking one is a collective.

    They end only if another rank of the group fails to load one. That leaves no rank waiting in here, so
    all can hear of it and save together.
    """
    mesh, device, group = stage.mesh, updater.world.device, updater.parallel.splitter.group
    numbers = range(start + mesh.data_rank(updater.world.rank), sys.maxsize, mesh.data_size)
    workers = Workers.of(stage.data, stage.recipe.imports, device)
    loaded = workers.map(
        source.produce, numbers[group.rank :: group.size], -(-stage.accumulation // group.size)
    )

    def next_encoded() -> MicroBatch:
        micro = next(loaded)
        with autocast(stage.train.precision, device):
            return micro._replace(batch=updater.task.encoded(micro.batch))

    with closing(loaded):
        yield from in_turns(next_encoded, group, device) if group.size > 1 else loaded
