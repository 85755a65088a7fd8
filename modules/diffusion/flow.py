"""Flow matching on straight paths (Liu et al. 2023): `x_t = (1 - sigma) * x0 + sigma * eps`."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ...utils.errors import NoCounterpart, UserError
from ...utils.interfaces.components import Denoise, Level
from ...utils.registry import DIFFUSION
from ..pretrained.hub import library_class
from .process import Process, Sampler, Scale

TIME_SCALE = 1000  # the denoiser sees `t = 1000 * sigma`, the range that timestep embeddings are made for


@DIFFUSION.register_class()
class FlowMatching(Process):
    """The denoiser predicts the velocity `eps - x0`.

    Args:
        timesteps: how training draws the noise level, before the shift (Esser et al. 2024, section 3.1).
        logit_mean, logit_std: the normal distribution of the level's logit, for `logit_normal`.
        shift: above 1, training and sampling spend more time at high noise, which larger clips need.
        sampler, sample_steps: a `SAMPLER` type or spec, and its number of steps.
    """

    num_timesteps = TIME_SCALE
    adjustable = ("timesteps", "logit_mean", "logit_std", "shift", "sample_steps", "sampler")

    def __init__(
        self,
        timesteps: Literal["logit_normal", "uniform"] = "logit_normal",
        logit_mean: float = 0.0,
        logit_std: PositiveFloat = 1.0,
        shift: PositiveFloat = 1.0,
        sample_steps: PositiveInt = 50,
        sampler: Sampler = "euler",
    ) -> None:
        super().__init__(sampler, sample_steps)
        self.timesteps, self.logit_mean, self.logit_std, self.shift = timesteps, logit_mean, logit_std, shift

    def loss(
        self, denoise: Denoise, x0: Tensor, *, t: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """The loss of each sample, float32 `[batch]`. `t` and `noise` are drawn unless given."""
        return self.loss_at(denoise, x0, self._draw_sigmas(x0) if t is None else t / TIME_SCALE, noise)

    def loss_at(self, denoise: Denoise, x0: Tensor, levels: Tensor, noise: Tensor | None = None) -> Tensor:
        x0, eps = x0.float(), self.draw_noise(x0) if noise is None else noise.float()
        x_t = torch.lerp(x0, eps, levels.view(-1, *[1] * (x0.ndim - 1)))
        error = denoise(x_t, levels * TIME_SCALE).float() - (eps - x0)
        return error.square().flatten(1).mean(1)

    def draw_timesteps(self, x0: Tensor) -> Tensor:
        return self._draw_sigmas(x0) * TIME_SCALE

    def scales(self, t: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        sigma = (t / TIME_SCALE).view(-1, *[1] * (like.ndim - 1))
        return 1 - sigma, sigma

    def sampling_levels(self, steps: int) -> list[Level]:
        return [Level(sigma * TIME_SCALE, 1 - sigma, sigma) for sigma in self.sigmas(steps)[:-1].tolist()]

    def _implied(
        self, denoise: Denoise, x_t: Tensor, t: Tensor, alpha: Scale, sigma: Scale
    ) -> Sequence[Tensor]:
        velocity = denoise(x_t, t).float()
        return x_t - sigma * velocity, x_t + alpha * velocity

    def sigmas(self, steps: int) -> Tensor:
        """The `steps + 1` noise levels of sampling, from 1 down to 0.

        They are those of diffusers' `FlowMatchEulerDiscreteScheduler`, which shifts the last one twice.
        """
        if steps < 1:
            raise UserError(f"sampling steps: should be 1 or more, got {steps}")
        lowest = self.shifted(torch.tensor(1 / TIME_SCALE, dtype=torch.float64, device="cpu"))
        levels = torch.linspace(1, float(lowest), steps, dtype=torch.float64, device="cpu")
        return torch.cat([self.shifted(levels), levels.new_zeros(1)]).float()

    def shifted(self, sigma: Tensor) -> Tensor:
        """Esser et al. 2024, equation 23. It keeps 0 and 1 in place."""
        return self.shift * sigma / (1 + (self.shift - 1) * sigma)

    def to_diffusers(self) -> dict[str, Any]:
        if self.sampler["type"] not in ("euler", "ddim") or self.sampler.get("eta"):
            raise NoCounterpart(
                f"diffusion.sampler: on a flow, diffusers has no counterpart of {self.sampler}"
            )
        scheduler = library_class("diffusers", "FlowMatchEulerDiscreteScheduler")
        return {"scheduler": scheduler(num_train_timesteps=TIME_SCALE, shift=self.shift)}

    def _draw_sigmas(self, x0: Tensor) -> Tensor:
        if self.timesteps == "uniform":
            return self.shifted(torch.rand(len(x0), device=x0.device))
        logits = self.logit_mean + self.logit_std * torch.randn(len(x0), device=x0.device)
        return self.shifted(torch.sigmoid(logits))
