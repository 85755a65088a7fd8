"""Gives a rank its micro-batches."""

import sys
from collections.abc import Generator

from ..distributed.world import World
from ..setup.plan import Stage
from .loader import MicroBatch, MicroBatches
from .workers import Workers


def feed(source: MicroBatches, stage: Stage, world: World, start: int) -> Generator[MicroBatch]:
    """This rank's, from micro-batch `start` on, without end.

    A failure to load must leave no other rank waiting in here, since all then save together.
    """
    mesh = stage.mesh
    workers = Workers.of(stage.data, stage.recipe.imports, world.device)
    numbers = range(start + mesh.data_rank(world.rank), sys.maxsize, mesh.data_size)
    return workers.map(source.produce, numbers, ahead=stage.accumulation)
