"""What Gaussian diffusion and flow matching share: `x_t = alpha_t * x0 + sigma_t * eps`, and the samplers."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...utils.errors import UserError
from ...utils.interfaces.components import Denoise, Diffusion, Estimate, Level
from ...utils.registry import SAMPLER

log = logging.getLogger(__name__)

Scale = Tensor | float
Sampler = str | dict[str, Any]  # a `SAMPLER` type, or a spec

CLEAN = Level(t=-1, alpha=1.0, sigma=0.0)


def weighted_mean(errors: Tensor, weights: Tensor | None) -> Tensor:
    """Each sample's mean. It is 0 where all of the weights are."""
    if weights is None:
        return errors.flatten(1).mean(1)
    total = weights.expand_as(errors).flatten(1).sum(1)
    return (errors * weights).flatten(1).sum(1) / total.clamp(min=1e-12)


class Process(Diffusion, ABC):
    """Timesteps `t` are `[batch]`, and run from nearly clean at 0 to noise at `num_timesteps`."""

    takes_sampler = True
    clamp: float | None = None

    def __init__(self, sampler: Sampler, sample_steps: int) -> None:
        self.sampler: dict[str, Any] = {"type": sampler} if isinstance(sampler, str) else dict(sampler)
        self.sample_steps = sample_steps

    def _pass_on(self, sampler: str, key: str, value: object) -> None:
        """No error: the key may come from a base recipe or a stored run, and the sampler from an override."""
        if self.sampler["type"] != sampler:
            log.warning(
                "diffusion.%s has no effect: it is for %s, not %s", key, sampler, self.sampler["type"]
            )
        elif self.sampler.setdefault(key, value) != value:
            log.warning("diffusion.%s has no effect, since diffusion.sampler.%s is given", key, key)

    @abstractmethod
    def draw_timesteps(self, x0: Tensor) -> Tensor:
        """A timestep for each sample, as training draws it."""

    @abstractmethod
    def scales(self, t: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """`alpha_t` and `sigma_t`, shaped to broadcast against `like`."""

    @abstractmethod
    def sampling_levels(self, steps: int) -> list[Level]:
        """The levels at which sampling asks the denoiser, from the noisiest down."""

    @abstractmethod
    def _implied(
        self, denoise: Denoise, x_t: Tensor, t: Tensor, alpha: Scale, sigma: Scale
    ) -> Sequence[Tensor]:
        """x0 and eps, from the denoiser's prediction."""

    @property
    def is_distilled(self) -> bool:
        """Whether it samples as a student does."""
        return bool(self.sampler["type"] == "consistency")

    def levels_for(self, latents: Tensor) -> list[Level]:
        """The levels at which `sample` asks the denoiser for such latents."""
        return self.sampling_levels(self.sample_steps)

    def even_timesteps(self, latents: Tensor, steps: int) -> list[float]:
        """The starts of so many like steps from pure noise to such latents, whatever the sampler."""
        return [level.t for level in self.sampling_levels(steps)]

    def draw_noise(self, x0: Tensor) -> Tensor:
        """Noise as training draws it."""
        return torch.randn(x0.shape, device=x0.device)  # randn_like would depend on the memory layout of x0

    def add_noise(self, x0: Tensor, t: Tensor, noise: Tensor | None = None) -> Tensor:
        """`x_t`. The noise is drawn unless given."""
        alpha, sigma = self.scales(t, x0)
        return alpha * x0 + sigma * (self.draw_noise(x0) if noise is None else noise)

    def estimate(self, denoise: Denoise, x_t: Tensor, t: Tensor) -> Sequence[Tensor]:
        """The x0 and the eps that the denoiser sees in `x_t`."""
        return self._implied(denoise, x_t, t, *self.scales(t, x_t))

    def estimator(self, denoise: Denoise) -> Estimate:
        """`estimate`, as a sampler takes it."""

        def estimate(x: Tensor, level: Level) -> tuple[Tensor, Tensor]:
            t, alpha, sigma = level
            if not sigma:
                raise UserError("diffusion.sampler: asked for an estimate at the last level, which is clean")
            x0, eps = self._implied(denoise, x, torch.full((len(x),), t, device=x.device), alpha, sigma)
            if self.clamp is not None:
                x0 = x0.clamp(-self.clamp, self.clamp)
                eps = (x - alpha * x0) / sigma
            return x0, eps

        return estimate

    def sample(
        self,
        denoise: Denoise,
        noise: Tensor,
        *,
        steps: int | None = None,
        generators: Sequence[torch.Generator] | None = None,
        with_grad: bool = False,
    ) -> Tensor:
        """Turn `noise` into a float32 sample. `with_grad` lets gradients flow back through every step.

        Further noise comes from `generators`, or else from the global one. They are one per item and on the
        CPU, so that neither batch nor device changes a sample.
        """

        def draw(like: Tensor) -> Tensor:
            if generators is None:
                return torch.randn_like(like)
            items = zip(like, generators, strict=True)
            return torch.stack([torch.randn(x.shape, generator=g, device="cpu") for x, g in items]).to(like)

        levels = [*self.sampling_levels(self.sample_steps if steps is None else steps), CLEAN]
        with torch.set_grad_enabled(with_grad and torch.is_grad_enabled()):
            x = SAMPLER.build_offering(
                self.sampler, estimate=self.estimator(denoise), x=noise.float(), levels=levels, draw=draw
            )
        if not isinstance(x, Tensor) or x.shape != noise.shape:
            raise UserError(f"diffusion.sampler: {self.sampler['type']} should return a tensor like its x")
        return x
