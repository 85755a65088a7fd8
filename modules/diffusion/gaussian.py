"""Discrete-time Gaussian diffusion (Ho et al. 2020): `x_t = alpha_t * x0 + sigma_t * eps`."""

import logging
from collections.abc import Iterable, Sequence
from math import sqrt
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from ...utils.devices import to_device
from ...utils.errors import NoCounterpart, UserError
from ...utils.interfaces.components import Denoise, Level
from ...utils.registry import DIFFUSION
from .process import Process, Sampler, Scale, weighted_mean
from .samplers import Eta, Variance
from .schedulers import to_scheduler
from .schedules import Schedule, alpha_bars, trailing_timesteps, with_zero_terminal_snr

log = logging.getLogger(__name__)

Beta = Annotated[float, Field(gt=0, lt=1)]
Target = Literal["eps", "x0", "v"]

DEFAULT_SAMPLE_STEPS = 50


@DIFFUSION.register_class()
class GaussianDiffusion(Process):
    """The noising process, its loss and its samplers, for latents `[batch, channels, frames, height, width]`.

    Args:
        schedule, num_timesteps, cosine_s, init_beta, last_beta: the noise schedule.
        zero_terminal_snr: rescale the schedule to end in pure noise.
        rescale_timesteps: show the denoiser timesteps from 0 to 1,000, however many there are.
        mean_type: what the denoiser predicts; `v` is from Salimans and Ho 2022.
        loss_type: the distance between prediction and target.
        min_snr_gamma: weigh the timesteps by Min-SNR (Hang et al. 2023), whose usual value is 5.
        noise_strength: offset noise, drawn once per sample, channel and frame.
        opti_timesteps: train only on the timesteps below this one.
        use_div_loss: penalise an estimate of x0 whose frames are all alike.
        sampler, sample_steps: a `SAMPLER` type or spec, and its steps, by default 50.
        eta, var_type: short for the `eta` of the sampler `ddim`, and the `var_type` of `ddpm`.
        clamp: while sampling, hold each estimate of x0 within plus and minus this value.
    """

    adjustable = (
        *("loss_type", "min_snr_gamma", "noise_strength", "opti_timesteps", "use_div_loss"),  # of the loss
        *("sampler", "sample_steps", "eta", "var_type", "clamp"),  # of sampling
    )

    def __init__(
        self,
        schedule: Schedule = "cosine",
        num_timesteps: Annotated[int, Field(ge=2)] = 1000,
        cosine_s: NonNegativeFloat = 0.008,
        init_beta: Beta | None = None,
        last_beta: Beta | None = None,
        zero_terminal_snr: bool = False,
        mean_type: Target = "v",
        loss_type: Literal["mse", "l1"] = "mse",
        min_snr_gamma: PositiveFloat | None = None,
        noise_strength: NonNegativeFloat = 0.0,
        opti_timesteps: PositiveInt | None = None,
        use_div_loss: bool = False,
        sampler: Sampler = "ddim",
        sample_steps: PositiveInt | None = None,
        eta: Eta = 0.0,
        var_type: Variance = "fixed_small",
        clamp: PositiveFloat | None = None,
        rescale_timesteps: bool = False,
    ) -> None:
        super().__init__(sampler, sample_steps or min(DEFAULT_SAMPLE_STEPS, num_timesteps))
        self.alpha_bar = alpha_bars(schedule, num_timesteps, cosine_s, init_beta, last_beta)
        if zero_terminal_snr:
            self.alpha_bar = with_zero_terminal_snr(self.alpha_bar)
        self.num_timesteps = num_timesteps
        self.mean_type: Target = mean_type
        self.loss_type = loss_type
        self.min_snr_gamma = min_snr_gamma
        self.noise_strength = noise_strength
        self.opti_timesteps = opti_timesteps or num_timesteps
        self.use_div_loss = use_div_loss
        self.clamp = clamp
        self.rescale_timesteps = rescale_timesteps
        self._tables: dict[torch.device, Tensor] = {}

        if mean_type == "eps" and zero_terminal_snr:
            raise UserError(
                "diffusion.mean_type: eps says nothing about x0 at zero SNR; "
                "use v or x0, or set diffusion.zero_terminal_snr=false"
            )
        if use_div_loss and mean_type != "eps":
            raise UserError(f"diffusion.use_div_loss: needs diffusion.mean_type=eps, not {mean_type}")
        self._check_steps("diffusion.opti_timesteps", self.opti_timesteps)
        self._check_steps("diffusion.sample_steps", self.sample_steps)
        if eta:
            self._pass_on("ddim", "eta", eta)
        if var_type != "fixed_small":
            self._pass_on("ddpm", "var_type", var_type)

    def loss(
        self,
        denoise: Denoise,
        x0: Tensor,
        *,
        t: Tensor | None = None,
        noise: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """The loss of each sample, float32 `[batch]`. `t` and `noise` are drawn unless given."""
        x0, t = x0.float(), self.draw_timesteps(x0) if t is None else t
        eps = self.draw_noise(x0) if noise is None else noise.float()
        alpha, sigma = self.scales(t, x0)
        x_t = alpha * x0 + sigma * eps
        prediction = denoise(x_t, self._shown(t)).float()

        match self.mean_type:
            case "eps":
                error = prediction - eps
            case "x0":
                error = prediction - x0
            case "v":
                error = prediction - (alpha * eps - sigma * x0)
        loss = weighted_mean(error.square() if self.loss_type == "mse" else error.abs(), weights)
        if self.min_snr_gamma is not None:
            loss = loss * min_snr_weight(alpha.flatten(), sigma.flatten(), self.min_snr_gamma, self.mean_type)
        if self.use_div_loss and x0.shape[2] > 1:
            loss = loss + diversity_loss((x_t - sigma * prediction) / alpha)
        return loss

    def loss_at(self, denoise: Denoise, x0: Tensor, levels: Tensor, **weights: Tensor) -> Tensor:
        """`loss`, at timesteps given as shares of their range."""
        t = (levels * self.num_timesteps).long().clamp(max=self.num_timesteps - 1)
        return self.loss(denoise, x0, t=t, **weights)

    def to_diffusers(self) -> dict[str, Any]:
        if self.rescale_timesteps and self.num_timesteps != 1000:
            raise NoCounterpart("diffusion.rescale_timesteps: diffusers' schedulers cannot do that")
        if self.clamp is not None:
            log.warning("diffusion.clamp is left out, since the stock pipelines do not clamp")
        return {"scheduler": to_scheduler(self.alpha_bar, self.mean_type, self.sampler)}

    def sampling_levels(self, steps: int) -> list[Level]:
        self._check_steps("sampling steps", steps)
        return self.levels(trailing_timesteps(self.num_timesteps, steps))

    def levels(self, timesteps: Iterable[int]) -> list[Level]:
        """These timesteps as a sampler takes them."""
        return [Level(t, sqrt(self.alpha_bar[t]), sqrt(1 - self.alpha_bar[t])) for t in timesteps]

    def _implied(
        self, denoise: Denoise, x_t: Tensor, t: Tensor, alpha: Scale, sigma: Scale
    ) -> Sequence[Tensor]:
        prediction = denoise(x_t, self._shown(t)).float()
        match self.mean_type:
            case "eps":
                return (x_t - sigma * prediction) / alpha, prediction
            case "x0":
                return prediction, (x_t - alpha * prediction) / sigma
            case "v":
                return alpha * x_t - sigma * prediction, sigma * x_t + alpha * prediction

    def _shown(self, t: Tensor) -> Tensor:
        return t * (1000 / self.num_timesteps) if self.rescale_timesteps else t

    def draw_timesteps(self, x0: Tensor) -> Tensor:
        return torch.randint(self.opti_timesteps, (len(x0),), device=x0.device)

    def draw_noise(self, x0: Tensor) -> Tensor:
        noise = super().draw_noise(x0)
        if self.noise_strength:
            noise += self.noise_strength * torch.randn(*x0.shape[:-2], 1, 1, device=x0.device)
        return noise

    def scales(self, t: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        if like.device not in self._tables:
            table = np.sqrt([self.alpha_bar, 1 - self.alpha_bar]).astype(np.float32)
            self._tables[like.device] = to_device(torch.from_numpy(table), like.device)
        alpha, sigma = self._tables[like.device][:, t].view(2, -1, *[1] * (like.ndim - 1))
        return alpha, sigma

    def _check_steps(self, name: str, steps: int) -> None:
        if not 1 <= steps <= self.num_timesteps:
            raise UserError(
                f"{name}: should be from 1 to diffusion.num_timesteps ({self.num_timesteps}), got {steps}"
            )


def min_snr_weight(alpha: Tensor, sigma: Tensor, gamma: float, mean_type: Target) -> Tensor:
    """`min(SNR, gamma)` on the error in x0, as a weight on the error in this target.

    At zero SNR that would be 0, and sampling starts there, so that timestep keeps a weight of 1.
    """
    signal, noise = alpha.square(), sigma.square()
    match mean_type:
        case "eps":
            weight = torch.clamp(gamma * noise / signal, max=1)
        case "x0":
            weight = torch.clamp(signal / noise, max=gamma)
        case "v":
            weight = torch.minimum(signal, gamma * noise)
    return torch.where(alpha > 0, weight, 1)


def diversity_loss(x0: Tensor) -> Tensor:
    """VGen's penalty on still clips, `[batch]`: it grows as the deviation over frames shrinks."""
    return 0.001 / (x0.std(dim=2).flatten(1).mean(1) + 0.0001)
