"""The life of one rank: connect, run the job, and report a failure."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from ...utils.config import Config
from ...utils.errors import RunError
from ...utils.files import no_space_cause
from ...utils.logs import console_logging
from ...utils.plugins import load_plugins
from ..distributed.world import World, choose_device
from ..precision import cuda_kernels, warn_if_emulated
from ..profiling.out_of_memory import advising_on_memory
from .allocator import keep_freed_memory
from .cores import warn_of_few_cores
from .failure import find_cause
from .network import LOOPBACK, gloo_interface
from .rendezvous import meet, meets_on_loopback
from .watchdog import Leave, Watchdog, group_timeout, print_and_leave

Job = Callable[[Config, World], object]

TO_SAVE_MEMORY = (
    "Set a lower train.memory_gb, for a plan that saves more, or lower data.batch_sizes, data.frame_lens "
    "or data.resolution. Another program may also hold a part of the memory"
)


class Placement(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    store_file: str | None = None  # where ranks on one machine meet, without opening a port


def run_rank(job: Job, cfg: Config, placement: Placement, leave: Leave = print_and_leave) -> None:
    """Run `job`. If any rank fails, this raises the job's first error, or where it is stuck calls `leave`."""
    with console_logging(speak=placement.rank == 0), _determinism(cfg.train.deterministic):
        load_plugins(cfg.imports)
        device = choose_device(cfg.device, placement.local_rank)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        elif device.type == "cpu":
            keep_freed_memory()
        timeout = timedelta(seconds=cfg.parallel.timeout)
        rank, size, _, local_size, _ = placement
        world = World(device, rank, size, local_size, group_timeout(timeout), cfg.parallel.timeout)
        if world.size == 1:
            _run(job, cfg, world)
            return
        store = meet(world, placement.store_file, timeout)
        watchdog = Watchdog(store, world, timeout, leave)
        try:
            with watchdog:
                _connect(world, store, group_timeout(timeout))
                _run(job, cfg, world)
                world.gather(None)  # no rank leaves while another may still need it
        except Exception as error:
            cause = watchdog.verdict or find_cause(error, store, world)
            if cause is error:
                raise
            raise cause from error
        dist.destroy_process_group()


def _run(job: Job, cfg: Config, world: World) -> None:
    warn_if_emulated(cfg.train.precision, world.device)
    warn_of_few_cores(cfg, world)
    try:
        with cuda_kernels(cfg, world.device), advising_on_memory(TO_SAVE_MEMORY):
            job(cfg, world)
    except Exception as error:
        if isinstance(error, RunError) or (cause := no_space_cause(error)) is None:
            raise
        where = getattr(error, "filename", None) or cfg.run_dir
        raise RunError(
            f"cannot write to {where}: {cause}. Earlier checkpoints are whole; free some space and run again"
        ) from error


def _connect(world: World, store: dist.Store, timeout: timedelta) -> None:
    is_local = world.size == world.local_size or meets_on_loopback()
    if interface := LOOPBACK if is_local else gloo_interface(os.environ["MASTER_ADDR"], store, world):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store.set_timeout(timeout)  # a new group waits on it for a slow rank
    backend = "cpu:gloo,cuda:nccl" if world.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout)
    # A broken network shows here, in seconds, and not after the models have loaded.
    answered = world.sum(torch.ones((), device=world.device)).item()
    if answered != world.size:
        raise RunError(f"a test collective reached {answered:g} of {world.size} ranks")


@contextmanager
def _determinism(wanted: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    if wanted:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if wanted:
            torch.use_deterministic_algorithms(before)
