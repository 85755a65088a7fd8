"""Flow matching on straight paths (Liu et al. 2023): `x_t = (1 - sigma) * x0 + sigma * eps`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ...utils.errors import UserError
from ...utils.interfaces.components import Denoise
from ...utils.registry import DIFFUSION
from ..pretrained.hub import library_class

TIME_SCALE = 1000  # the denoiser sees `t = 1000 * sigma`, the range that timestep embeddings are made for


@DIFFUSION.register_class()
class FlowMatching:
    """The denoiser predicts the velocity `eps - x0`, and sampling follows it with Euler steps.

    Args:
        timesteps: how training draws the noise level, before the shift (Esser et al. 2024, section 3.1).
        logit_mean, logit_std: the normal distribution of the level's logit, for `logit_normal`.
        shift: above 1, training and sampling spend more time at high noise, which larger clips need.
        sample_steps: the number of Euler steps.
    """

    num_timesteps = TIME_SCALE
    #: The arguments that may change when a run is resumed: none alters what a prediction means.
    adjustable: ClassVar[tuple[str, ...]] = ("timesteps", "logit_mean", "logit_std", "shift", "sample_steps")

    def __init__(
        self,
        timesteps: Literal["logit_normal", "uniform"] = "logit_normal",
        logit_mean: float = 0.0,
        logit_std: PositiveFloat = 1.0,
        shift: PositiveFloat = 1.0,
        sample_steps: PositiveInt = 50,
    ) -> None:
        self.timesteps, self.logit_mean, self.logit_std = timesteps, logit_mean, logit_std
        self.shift, self.sample_steps = shift, sample_steps

    def loss(self, denoise: Denoise, x0: Tensor) -> Tensor:
        """The loss of each sample, float32 `[batch]`."""
        return self.loss_at(denoise, x0, self.shifted(self._draw_levels(len(x0), x0.device)))

    def loss_at(self, denoise: Denoise, x0: Tensor, levels: Tensor) -> Tensor:
        """`loss`, at these noise levels."""
        x0, sigma = x0.float(), levels
        # Not randn_like: its values would depend on the memory layout of x0.
        eps = torch.randn(x0.shape, device=x0.device)
        x_t = torch.lerp(x0, eps, sigma.view(-1, *[1] * (x0.ndim - 1)))
        error = denoise(x_t, sigma * TIME_SCALE).float() - (eps - x0)
        return error.square().flatten(1).mean(1)

    @torch.no_grad()
    def sample(
        self,
        denoise: Denoise,
        noise: Tensor,
        *,
        steps: int | None = None,
        generators: Sequence[torch.Generator] | None = None,
    ) -> Tensor:
        """Turn `noise` into a float32 sample. No further noise is drawn, so `generators` stay untouched."""
        x = noise.float()
        for sigma, sigma_next in pairwise(self.sigmas(self.sample_steps if steps is None else steps).to(x)):
            x = x + (sigma_next - sigma) * denoise(x, (sigma * TIME_SCALE).expand(len(x))).float()
        return x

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
        scheduler = library_class("diffusers", "FlowMatchEulerDiscreteScheduler")
        return {"scheduler": scheduler(num_train_timesteps=TIME_SCALE, shift=self.shift)}

    def _draw_levels(self, count: int, device: torch.device) -> Tensor:
        if self.timesteps == "uniform":
            return torch.rand(count, device=device)
        return torch.sigmoid(self.logit_mean + self.logit_std * torch.randn(count, device=device))
