"""The base of variational autoencoders that wrap one of diffusers' networks."""

from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from ...utils.interfaces.components import AutoEncoder, Posterior
from ...utils.registry import DISTRIBUTION


class DiffusersAutoEncoder(AutoEncoder):
    """A subclass sets `network`. `posterior` is a `DISTRIBUTION` spec; `DiagonalGaussian` by default."""

    adjustable: ClassVar[tuple[str, ...]] = ("posterior",)
    network: Any

    def __init__(self, posterior: dict[str, Any] | None) -> None:
        super().__init__()
        self.posterior = posterior or {"type": "DiagonalGaussian"}
        DISTRIBUTION.check(self.posterior, offered=["parameters"])

    def posterior_of(self, encoded: Tensor) -> Posterior:
        posterior: Posterior = DISTRIBUTION.build(self.posterior, parameters=encoded)
        return posterior

    def save_weights(self, folder: Path) -> Path:
        self.network.save_pretrained(folder)
        return folder

    def to_diffusers(self) -> dict[str, Any]:
        return {"vae": self.network}
