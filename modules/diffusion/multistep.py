"""Samplers that reuse their earlier estimates, through diffusers' schedulers.

Any process is a flow in `x / (alpha + sigma)`, so they serve Gaussian diffusion too.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ...utils.interfaces.components import Estimate, Level
from ...utils.registry import SAMPLER
from ..pretrained.hub import library_class

SCHEDULERS = {"unipc": "UniPCMultistepScheduler", "dpm_solver": "DPMSolverMultistepScheduler"}
NOISIEST = 1 - 1e-6  # they take the logarithm of what is left

Order = Literal[1, 2, 3]


@SAMPLER.register_function()
def unipc(estimate: Estimate, x: Tensor, levels: Sequence[Level], order: Order = 2) -> Tensor:
    """UniPC (Zhao et al. 2023), which Wan ships with. It corrects each step with the next estimate."""
    return _solve({"type": "unipc", "order": order}, estimate, x, levels)


@SAMPLER.register_function()
def dpm_solver(estimate: Estimate, x: Tensor, levels: Sequence[Level], order: Order = 2) -> Tensor:
    """The multistep DPM-Solver++ (Lu et al. 2022)."""
    return _solve({"type": "dpm_solver", "order": order}, estimate, x, levels)


def flow_scheduler(sampler: Mapping[str, Any], **settings: Any) -> Any:
    """The scheduler of this `SAMPLER` spec."""
    scheduler = library_class("diffusers", SCHEDULERS[sampler["type"]])
    with torch.device("cpu"):
        return scheduler(solver_order=int(sampler.get("order", 2)), use_flow_sigmas=True, **settings)


def _solve(sampler: Mapping[str, Any], estimate: Estimate, x: Tensor, levels: Sequence[Level]) -> Tensor:
    scheduler, scales = flow_scheduler(sampler, prediction_type="sample"), [a + s for _, a, s in levels]
    scheduler.set_timesteps(len(levels) - 1)
    scheduler.set_begin_index(0)
    sigmas = [min(level.sigma / scale, NOISIEST) for level, scale in zip(levels, scales, strict=True)]
    scheduler.sigmas, x = torch.tensor(sigmas, device="cpu"), x / scales[0]
    for t, level, scale in zip(scheduler.timesteps, levels, scales, strict=False):
        x0, _ = estimate(x * scale, level)
        with torch.autocast(x.device.type, enabled=False):
            x = scheduler.step(x0, t, x).prev_sample
    return x
