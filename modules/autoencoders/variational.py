"""The bases of the variational autoencoders, and their posterior."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...utils.interfaces.components import AutoEncoder, Posterior
from ...utils.registry import DISTRIBUTION
from ..pretrained.deferred import PublishedEncoder

TILE_PARTS = 4  # neighbouring tiles overlap by one such part, which must be whole latents


@DISTRIBUTION.register_class()
class DiagonalGaussian:
    """`parameters` holds means, then log variances, along the channels.

    With `deterministic`, a sample is the mean.
    """

    def __init__(self, parameters: Tensor, deterministic: bool = False) -> None:
        self.mean, log_variance = parameters.float().chunk(2, dim=1)
        self.log_variance = log_variance.clamp(-30, 20)
        self.deterministic = deterministic

    def sample(self) -> Tensor:
        if self.deterministic:
            return self.mean
        # Not randn_like: its values would depend on the memory layout, which a cache does not keep.
        noise = torch.randn(self.mean.shape, device=self.mean.device)
        return self.mean + (self.log_variance / 2).exp() * noise

    def mode(self) -> Tensor:
        return self.mean

    def kl(self) -> Tensor:
        """Kingma and Welling 2014, appendix B."""
        return (self.mean.square() + self.log_variance.exp() - 1 - self.log_variance).flatten(1).mean(1) / 2


class VariationalAutoEncoder(AutoEncoder):
    """`posterior` is a `DISTRIBUTION` spec; `DiagonalGaussian` by default."""

    adjustable: ClassVar[tuple[str, ...]] = ("posterior",)

    def __init__(self, posterior: dict[str, Any] | None) -> None:
        super().__init__()
        self.posterior = posterior or {"type": "DiagonalGaussian"}
        DISTRIBUTION.check(self.posterior, offered=["parameters"])

    def posterior_of(self, encoded: Tensor) -> Posterior:
        posterior: Posterior = DISTRIBUTION.build(self.posterior, parameters=encoded)
        return posterior


class DiffusersAutoEncoder(PublishedEncoder, VariationalAutoEncoder):
    """Wraps one of diffusers' networks, which a subclass opens."""

    def save_weights(self, folder: Path) -> Path:
        self.loaded_network().save_pretrained(folder)
        return folder

    def to_diffusers(self) -> dict[str, Any]:
        return {"vae": self.loaded_network()}
