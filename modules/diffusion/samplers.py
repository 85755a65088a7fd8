"""Samplers: each walks `x` down a list of noise levels, asking a denoiser at all but the last.

They are written in `alpha` and `sigma` alone, so Gaussian diffusion and flow matching share them.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import sqrt
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from ...utils.interfaces.components import DrawNoise, Estimate, Level
from ...utils.registry import SAMPLER

Eta = Annotated[float, Field(ge=0, le=1)]
Variance = Literal["fixed_small", "fixed_large"]


@SAMPLER.register_function()
def euler(estimate: Estimate, x: Tensor, levels: Sequence[Level]) -> Tensor:
    """Euler steps along `dx = x0 * d(alpha) + eps * d(sigma)`. They draw no noise."""
    for now, after in pairwise(levels):
        x0, eps = estimate(x, now)
        x = after.alpha * x0 + after.sigma * eps
    return x


@SAMPLER.register_function()
def ddim(estimate: Estimate, x: Tensor, levels: Sequence[Level], draw: DrawNoise, eta: Eta = 0.0) -> Tensor:
    """Song et al. 2021, equations 12 and 16. `eta` is how much fresh noise it adds; at 0 it is `euler`."""
    for now, after in pairwise(levels):
        x0, eps = estimate(x, now)
        fresh = eta * sqrt(_beta(now, after)) * after.sigma / now.sigma
        x = after.alpha * x0 + sqrt(max(after.sigma**2 - fresh**2, 0)) * eps
        if fresh > 0:
            x = x + fresh * draw(x)
    return x


@SAMPLER.register_function()
def ddpm(
    estimate: Estimate,
    x: Tensor,
    levels: Sequence[Level],
    draw: DrawNoise,
    var_type: Variance = "fixed_small",
) -> Tensor:
    """Ho et al. 2020, equations 6 and 7, with beta respaced as in Nichol and Dhariwal 2021, section 4."""
    for now, after in pairwise(levels):
        x0, _ = estimate(x, now)
        beta, left = _beta(now, after), (after.sigma / now.sigma) ** 2
        x = after.alpha * beta / now.sigma**2 * x0 + now.alpha / after.alpha * left * x
        if after.sigma > 0:
            x = x + sqrt(beta if var_type == "fixed_large" else beta * left) * draw(x)
    return x


@SAMPLER.register_function()
def consistency(estimate: Estimate, x: Tensor, levels: Sequence[Level], draw: DrawNoise) -> Tensor:
    """For distilled models: each step ends at a clean clip, which gets fresh noise (Song et al. 2023)."""
    for now, after in pairwise(levels):
        x, _ = estimate(x, now)
        if after.sigma > 0:
            x = after.alpha * x + after.sigma * draw(x)
    return x


def _beta(now: Level, after: Level) -> float:
    """The variance that the noising process adds between the two levels."""
    return now.sigma**2 - (now.alpha / after.alpha * after.sigma) ** 2
