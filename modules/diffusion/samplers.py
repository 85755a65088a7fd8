"""Samplers: each walks `x` down a list of noise levels, asking a denoiser at all but the last."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import sqrt
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Variance = Literal["fixed_small", "fixed_large"]

#: `(x_t, t) -> (x0, eps)`: the clean sample and the noise that a denoiser sees in `x_t`.
Estimate = Callable[[Tensor, int], tuple[Tensor, Tensor]]
#: Fresh standard normal noise, shaped like the argument.
DrawNoise = Callable[[Tensor], Tensor]


class Level(NamedTuple):
    t: int
    alpha_bar: float


CLEAN = Level(t=-1, alpha_bar=1.0)


def ddim(estimate: Estimate, x: Tensor, levels: Sequence[Level], draw: DrawNoise, eta: float) -> Tensor:
    """Song et al. 2021, equations 12 and 16. It is deterministic when `eta` is 0."""
    for (t, alpha_bar), (_, alpha_bar_next) in pairwise(levels):
        x0, eps = estimate(x, t)
        sigma = eta * sqrt((1 - alpha_bar_next) / (1 - alpha_bar) * (1 - alpha_bar / alpha_bar_next))
        x = sqrt(alpha_bar_next) * x0 + sqrt(max(1 - alpha_bar_next - sigma**2, 0)) * eps
        if sigma > 0:
            x = x + sigma * draw(x)
    return x


def ddpm(
    estimate: Estimate, x: Tensor, levels: Sequence[Level], draw: DrawNoise, variance: Variance
) -> Tensor:
    """Ho et al. 2020, equations 6 and 7, with beta respaced as in Nichol and Dhariwal 2021, section 4."""
    for (t, alpha_bar), (_, alpha_bar_next) in pairwise(levels):
        x0, _ = estimate(x, t)
        beta = 1 - alpha_bar / alpha_bar_next
        beta_tilde = beta * (1 - alpha_bar_next) / (1 - alpha_bar)
        x0_weight = sqrt(alpha_bar_next) * beta / (1 - alpha_bar)
        x_weight = sqrt(1 - beta) * (1 - alpha_bar_next) / (1 - alpha_bar)
        x = x0_weight * x0 + x_weight * x
        if alpha_bar_next < 1:
            x = x + sqrt(beta if variance == "fixed_large" else beta_tilde) * draw(x)
    return x


def trailing_timesteps(num_timesteps: int, steps: int) -> list[int]:
    """Evenly spaced timesteps, falling from the very last one (Lin et al. 2024, table 2)."""
    return [round(num_timesteps - i * (num_timesteps / steps)) - 1 for i in range(steps)]


def noise_per_item(generators: Sequence[torch.Generator]) -> DrawNoise:
    """Draw each item's noise from its own CPU generator, so that neither batch nor device changes it."""

    def draw(like: Tensor) -> Tensor:
        items = zip(like, generators, strict=True)
        return torch.stack([torch.randn(x.shape, generator=g, device="cpu") for x, g in items]).to(like)

    return draw
