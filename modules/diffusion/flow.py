"""Flow matching on straight paths (Liu et al. 2023): `x_t = (1 - sigma) * x0 + sigma * eps`."""

import copy
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from ...utils.errors import NoCounterpart, UserError
from ...utils.interfaces.components import Denoise, Level
from ...utils.registry import DIFFUSION
from ..pretrained.hub import library_class
from .multistep import SCHEDULERS, flow_scheduler
from .process import Process, Sampler, Scale, weighted_mean
from .samplers import Eta

TIME_SCALE = 1000  # the denoiser sees `t = 1000 * sigma`, the range that timestep embeddings are made for

Point = tuple[PositiveInt, PositiveFloat]  # a number of latent positions, and its shift


@DIFFUSION.register_class()
class FlowMatching(Process):
    """The denoiser predicts the velocity `eps - x0`.

    Args:
        timesteps: how training draws the noise level, before the shift (Esser et al. 2024, section 3.1).
        logit_mean, logit_std: the normal distribution of the level's logit, for `logit_normal`.
        shift: above 1, training and sampling spend more time at high noise, which larger clips need.
            Given two `[latent positions, shift]`, its logarithm is linear in a clip's positions.
        sampler, sample_steps: a `SAMPLER` type or spec, and its number of steps.
        sample_shift: the shift of sampling, where that is another.
        even_steps: before the shift, sampling's levels run from 1 to `1 / steps`, and not to about 0.
        last_sigma: sampling's levels are stretched to end at this one, before the step to 0.
        eta: short for the `eta` of the sampler `ddim`.
    """

    num_timesteps = TIME_SCALE
    adjustable = (
        *("timesteps", "logit_mean", "logit_std", "shift"),
        *("sample_steps", "sampler", "sample_shift", "even_steps", "last_sigma", "eta"),
    )

    def __init__(
        self,
        timesteps: Literal["logit_normal", "uniform"] = "logit_normal",
        logit_mean: float = 0.0,
        logit_std: PositiveFloat = 1.0,
        shift: PositiveFloat | tuple[Point, Point] = 1.0,
        sample_steps: PositiveInt = 50,
        sampler: Sampler = "euler",
        sample_shift: PositiveFloat | None = None,
        even_steps: bool = False,
        last_sigma: Annotated[float, Field(gt=0, lt=1)] | None = None,
        eta: Eta = 0.0,
    ) -> None:
        super().__init__(sampler, sample_steps)
        if eta:
            self._pass_on("ddim", "eta", eta)
        self.timesteps, self.logit_mean, self.logit_std = timesteps, logit_mean, logit_std
        self._points = shift if isinstance(shift, Sequence) else None
        self.shift: float = shift[0][1] if isinstance(shift, Sequence) else shift
        self.sample_shift, self.even_steps, self.last_sigma = sample_shift, even_steps, last_sigma
        if self._points and self._points[0][0] == self._points[1][0]:
            raise UserError("diffusion.shift: its two points need different numbers of positions")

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
        levels = self._draw_sigmas(x0) if t is None else t / TIME_SCALE
        return self.loss_at(denoise, x0, levels, noise, **{} if weights is None else {"weights": weights})

    def loss_at(
        self,
        denoise: Denoise,
        x0: Tensor,
        levels: Tensor,
        noise: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        x0, eps = x0.float(), self.draw_noise(x0) if noise is None else noise.float()
        x_t = torch.lerp(x0, eps, levels.view(-1, *[1] * (x0.ndim - 1)))
        error = denoise(x_t, levels * TIME_SCALE).float() - (eps - x0)
        return weighted_mean(error.square(), weights)

    def draw_timesteps(self, x0: Tensor) -> Tensor:
        return self._draw_sigmas(x0) * TIME_SCALE

    def draw_between(self, x0: Tensor, low: float, high: float) -> Tensor:
        sized = self._for(x0)
        first, last = (sized._share_below(min(t / TIME_SCALE, 1)) for t in (low, high))
        drawn = first + (last - first) * torch.rand(len(x0), device=x0.device)
        if self.timesteps == "logit_normal":
            drawn = torch.sigmoid(self.logit_mean + self.logit_std * math.sqrt(2) * (2 * drawn - 1).erfinv())
        return (sized.shifted(drawn) * TIME_SCALE).clamp(low, high)

    def scales(self, t: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        sigma = (t / TIME_SCALE).view(-1, *[1] * (like.ndim - 1))
        return 1 - sigma, sigma

    def sample(self, denoise: Denoise, noise: Tensor, **options: Any) -> Tensor:
        return super(FlowMatching, self._for(noise, self.sample_shift)).sample(denoise, noise, **options)

    def levels_for(self, latents: Tensor) -> list[Level]:
        return self._for(latents, self.sample_shift).sampling_levels(self.sample_steps)

    def even_timesteps(self, latents: Tensor, steps: int) -> list[float]:
        shifted = self._for(latents, self.sample_shift).shifted
        return (TIME_SCALE * shifted(torch.linspace(1, 1 / steps, steps, device="cpu"))).tolist()

    def sampling_levels(self, steps: int) -> list[Level]:
        sigmas = self.sigmas(steps)[:-1].tolist()
        times = [sigma * TIME_SCALE for sigma in sigmas]
        if self._has_own_levels:  # its timesteps are whole numbers
            (scheduler := self._scheduler()).set_timesteps(steps)
            times, sigmas = scheduler.timesteps.tolist(), scheduler.sigmas[:-1].tolist()
        return [Level(t, 1 - sigma, sigma) for t, sigma in zip(times, sigmas, strict=True)]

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
        end = 1 / steps if self.even_steps else float(lowest)
        levels = self.shifted(torch.linspace(1, end, steps, dtype=torch.float64, device="cpu"))
        if (last := self._last_level(steps)) and steps > 1:
            levels = 1 - (1 - levels) * (1 - last) / (1 - levels[-1])
        return torch.cat([levels, levels.new_zeros(1)]).float()

    def shifted(self, sigma: Tensor) -> Tensor:
        """Esser et al. 2024, equation 23. It keeps 0 and 1 in place."""
        return self.shift * sigma / (1 + (self.shift - 1) * sigma)

    def to_diffusers(self) -> dict[str, Any]:
        is_euler = self.sampler["type"] in ("euler", "ddim", "consistency") and not self.sampler.get("eta")
        if not (is_euler or self._has_own_levels):
            raise NoCounterpart(
                f"diffusion.sampler: on this flow, diffusers has no counterpart of {self.sampler}"
            )
        return {"scheduler": self._scheduler()}

    def _last_level(self, steps: int) -> float | None:
        """A step from next to no noise would waste one of a student's few, so it ends as even steps do."""
        if self.last_sigma or self.even_steps or not self.is_distilled:
            return self.last_sigma
        shift = self.sample_shift or (self._points[0][1] if self._points else self.shift)
        return shift / (steps + shift - 1) if steps > 1 else None

    @property
    def _has_own_levels(self) -> bool:
        """Whether the sampler is one of diffusers' schedulers, and nothing asks for other levels."""
        return self.sampler["type"] in SCHEDULERS and not (self.even_steps or self.last_sigma or self._points)

    def _scheduler(self) -> Any:
        shift = self.sample_shift or self.shift
        if self._has_own_levels:
            return flow_scheduler(self.sampler, flow_shift=shift, prediction_type="flow_prediction")
        settings: dict[str, Any] = {"shift": shift, "shift_terminal": self._last_level(self.sample_steps)}
        settings |= {"stochastic_sampling": True} if self.is_distilled else {}
        if self._points and not self.sample_shift:
            settings |= {"shift": 1.0, "use_dynamic_shifting": True}
            for end, (positions, shift) in zip(("base", "max"), self._points, strict=True):
                settings |= {f"{end}_image_seq_len": positions, f"{end}_shift": math.log(shift)}
        return library_class("diffusers", "FlowMatchEulerDiscreteScheduler")(TIME_SCALE, **settings)

    def _for(self, latents: Tensor, shift: float | None = None) -> Self:
        """This process with one shift: the given one, or that of these latents."""
        if self._points and not shift:
            (few, low), (many, high) = self._points
            shift = low * (high / low) ** ((math.prod(latents.shape[2:]) - few) / (many - few))
        if not shift:
            return self
        sized = copy.copy(self)
        sized.shift = shift
        return sized

    def _share_below(self, sigma: float) -> float:
        """Of the levels that training draws."""
        plain = sigma / (self.shift - (self.shift - 1) * sigma)
        if self.timesteps == "uniform" or sigma in (0, 1):
            return plain
        return NormalDist(self.logit_mean, self.logit_std).cdf(math.log(plain / (1 - plain)))

    def _draw_sigmas(self, x0: Tensor) -> Tensor:
        if self.timesteps == "uniform":
            return self._for(x0).shifted(torch.rand(len(x0), device=x0.device))
        logits = self.logit_mean + self.logit_std * torch.randn(len(x0), device=x0.device)
        return self._for(x0).shifted(torch.sigmoid(logits))
