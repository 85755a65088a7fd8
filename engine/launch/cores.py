"""Warns when a machine gives a job fewer cores than it has busy processes."""

import logging
import os
import socket
from collections import defaultdict

from ...utils.config import Config
from ...utils.config.schema import Data
from ..data.workers import Workers
from ..distributed.world import World

log = logging.getLogger(__name__)


def warn_of_few_cores(cfg: Config, world: World) -> None:
    """A collective. A scheduler may bind each rank to cores of its own, so a machine's are added up."""
    workers, everything = (
        Workers.of(cfg.data, cfg.imports, world.device).processes,
        range(os.cpu_count() or 1),
    )
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(everything)
    if (
        world.size == 1
        and len(own) == len(everything)
        and workers <= Data.model_fields["num_workers"].default
    ):
        return  # the defaults on a small computer, which has no more to give
    machines: dict[str, list[set[int]]] = defaultdict(list)
    for host, cores in world.gather((socket.gethostname(), own)):
        machines[host].append(cores)
    for host, ranks in machines.items():
        if (present := len(set().union(*ranks))) < (needed := len(ranks) * (1 + workers)):
            log.warning(
                "Too few CPU cores on %s: the job may use %d, and needs %d, for %d x (a rank and %d loader "
                "workers). Ask for more (Slurm: --cpus-per-task), or lower data.num_workers",
                *(host, present, needed, len(ranks), workers),
            )
            return
