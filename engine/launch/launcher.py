"""Decides how the ranks come about: inline, spawned here, or started by torchrun."""

import os
from pathlib import Path
from typing import NamedTuple

import torch

from ...utils.config import Config
from ...utils.config.schema import Recipe
from ...utils.errors import UserError
from ...utils.logs import outliving_the_terminal
from ..distributed.world import choose_device
from ..signals import exit_with_parent, stop_on_signals
from .rank import Job, Placement, run_rank
from .supervisor import supervise


class Layout(NamedTuple):
    """How many ranks a job has, and which of them are this machine's."""

    size: int
    local_size: int
    first_rank: int


def launch(job: Job, cfg: Config) -> None:
    """Run `job(cfg, world)` on every rank that this process is responsible for."""
    size, local_size, first_rank = planned_layout(cfg)
    if size > 1 and choose_device(cfg.device).type == "mps":
        raise UserError("parallel.nproc: 'mps' takes one process; set device=cpu for several")
    with stop_on_signals(), outliving_the_terminal():
        if _under_torchrun():
            if "TORCHELASTIC_RUN_ID" in os.environ:  # a killed torchrun leaves its workers running
                exit_with_parent(os.getppid())
            run_rank(job, cfg, Placement(_variable("RANK"), size, _variable("LOCAL_RANK"), local_size))
        elif local_size == 1:
            run_rank(job, cfg, Placement(first_rank, size, 0, 1))
        else:
            supervise(job, cfg, [Placement(first_rank + i, size, i, local_size) for i in range(local_size)])


def launch_without_recipe(job: Job, folder: Path, device: str) -> None:
    """`launch` for a job that trains nothing and writes into `folder`."""
    untrained = {"train": {"steps": 1, "precision": "fp32"}, "data": {"num_workers": 0}}
    launch(
        job,
        Config(Recipe.model_validate({"run_dir": str(folder), "device": device, **untrained}).model_dump()),
    )


def planned_layout(cfg: Config) -> Layout:
    """Under torchrun, `RANK` and `WORLD_SIZE` count processes. Without it they count machines."""
    machines = _variable("WORLD_SIZE", default=1)
    machine = _variable("RANK") if machines > 1 else 0
    if machines < 1 or machine >= machines:
        raise UserError(f"RANK is {machine}, which does not lie below a WORLD_SIZE of {machines}")
    if machines > 1 and not os.environ.get("MASTER_ADDR"):
        raise UserError(f"WORLD_SIZE is {machines}, so MASTER_ADDR must name the machine of rank 0")
    if _under_torchrun():
        return Layout(machines, _variable("LOCAL_WORLD_SIZE", default=1), machine - _variable("LOCAL_RANK"))
    nproc = cfg.parallel.nproc
    if nproc == "auto":
        nproc = max(1, torch.cuda.device_count()) if cfg.device in ("auto", "cuda") else 1
    return Layout(machines * nproc, nproc, machine * nproc)


def _under_torchrun() -> bool:
    return all(name in os.environ for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"))


def _variable(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, "" if default is None else str(default))
    if not text.isdecimal():
        raise UserError(f"the environment variable {name} should be a whole number, got '{text}'")
    return int(text)
