"""Noise schedules. Each gives alpha-bar: the share of variance that is signal, per timestep.

They are float64 NumPy arrays, which no default torch device affects.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ...utils.errors import UserError

Schedule = Literal["linear", "linear_sd", "quadratic", "cosine"]
Table = NDArray[np.float64]

MAX_BETA = 0.999
MIN_ALPHA_BAR = 1e-60  # its root, which the eps target divides by, still fits in float32


def alpha_bars(
    schedule: Schedule, num_timesteps: int, cosine_s: float, init_beta: float | None, last_beta: float | None
) -> Table:
    """Alpha-bar of the named schedule. A beta left as None takes the schedule's published value."""
    match schedule:
        case "cosine":
            if init_beta is not None or last_beta is not None:
                key = "last_beta" if init_beta is None else "init_beta"
                raise UserError(
                    f"diffusion.{key}: the cosine schedule is shaped by cosine_s alone; remove it"
                )
            betas = cosine_betas(num_timesteps, cosine_s)
        case "linear":  # Ho et al. 2020, stretched so that any length ends in about the same noise
            stretch = 1000 / num_timesteps
            betas = np.linspace(init_beta or 1e-4 * stretch, last_beta or 0.02 * stretch, num_timesteps)
        case "linear_sd":  # Stable Diffusion
            betas = quadratic_betas(num_timesteps, init_beta or 0.00085, last_beta or 0.012)
        case "quadratic":  # Rombach et al. 2022
            betas = quadratic_betas(num_timesteps, init_beta or 0.0015, last_beta or 0.0195)
    alpha_bar = np.cumprod(1 - np.minimum(betas, MAX_BETA), dtype=np.float64)
    if alpha_bar[-1] < MIN_ALPHA_BAR:
        raise UserError(
            "diffusion.last_beta: the signal vanishes long before the last timestep; lower the betas"
        )
    return alpha_bar


def quadratic_betas(num_timesteps: int, first: float, last: float) -> Table:
    """Betas whose square roots are evenly spaced."""
    return np.linspace(first**0.5, last**0.5, num_timesteps, dtype=np.float64) ** 2


def cosine_betas(num_timesteps: int, s: float) -> Table:
    """Nichol and Dhariwal 2021, equation 17."""
    progress = np.linspace(0, 1, num_timesteps + 1, dtype=np.float64)
    f: Table = np.cos((progress + s) / (1 + s) * np.pi / 2) ** 2
    return 1 - f[1:] / f[:-1]


def with_zero_terminal_snr(alpha_bar: Table) -> Table:
    """Shift and scale so that the last timestep is pure noise (Lin et al. 2024, algorithm 1)."""
    signal = np.sqrt(alpha_bar)
    rescaled: Table = (signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])
    return rescaled**2


def trailing_timesteps(num_timesteps: int, steps: int) -> list[int]:
    """Evenly spaced timesteps, falling from the very last one (Lin et al. 2024, table 2)."""
    return [round(num_timesteps - i * (num_timesteps / steps)) - 1 for i in range(steps)]
