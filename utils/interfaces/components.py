"""What a task expects of denoisers, autoencoders, embedders and diffusion processes.

Pixels and latents are `[batch, channels, frames, height, width]`; pixels lie in [-1, 1].
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

#: A denoiser with its conditioning bound: `(x_t, t [batch]) -> prediction`, shaped like `x_t`.
Denoise = Callable[[Tensor, Tensor], Tensor]


class TextEmbedding(NamedTuple):
    tokens: Tensor  # [batch, length, dim]; the length is the same for every batch
    mask: Tensor | None = None  # bool [batch, length], false on padding; None attends to all

    def row(self, index: int) -> "TextEmbedding":
        """One text, as a batch of one."""
        return TextEmbedding(self.tokens[index, None], None if self.mask is None else self.mask[index, None])

    @staticmethod
    def join(texts: Sequence["TextEmbedding"]) -> "TextEmbedding":
        masks = [text.mask for text in texts if text.mask is not None]
        return TextEmbedding(torch.cat([text.tokens for text in texts]), torch.cat(masks) if masks else None)


class StockPipeline(NamedTuple):
    """A model's `stock_pipeline`: the diffusers pipeline that its export makes up.

    The model, the encoders and the diffusion each give their parts of it through
    `to_diffusers() -> {part's name: object}`, which may raise `NoCounterpart`.
    """

    name: str
    parts: Mapping[str, tuple[str, ...]]  # the classes that it needs some of its parts to have
    options: Mapping[str, object] = {}  # its constructor's other arguments


class Embedder(Protocol):
    """An `EMBEDDER`: a frozen module. A caption's embedding never depends on the rest of its batch."""

    dim: int

    def __call__(self, texts: Sequence[str]) -> TextEmbedding | Tensor: ...


class Captioner(Protocol):
    """A `MODEL` for captioning.

    `pictures` are uint8 `[batch, height, width, 3]`. If the model takes `context_dim` and there is an
    embedder, which then has `takes_pictures = True`, they are its `[batch, tokens, dim]` instead.
    """

    def tokenise(self, caption: str) -> list[int]:
        """The opening token, the caption's own, and the closing one."""

    def __call__(self, pictures: Tensor, written: Tensor) -> Tensor:
        """Causal logits for the token after each one `written`: `[batch, length, vocabulary]`."""

    def caption(self, pictures: Tensor, beams: int, max_tokens: int, length_penalty: float) -> list[str]: ...


class Posterior(Protocol):
    """A `DISTRIBUTION`, built with an encoder's output as `parameters`."""

    def sample(self) -> Tensor: ...

    def mode(self) -> Tensor: ...

    def kl(self) -> Tensor:
        """Divergence from the prior in nats, per latent value: `[batch]`."""


class AutoEncoder(Protocol):
    """An `AUTO_ENCODER`: a frozen module that takes whole clips.

    A clip of `1 + k * temporal_compression` frames gives `1 + k` latent frames.
    """

    latent_channels: int
    spatial_compression: int
    temporal_compression: int
    per_frame: bool  # no frame's latent depends on another frame

    def encode(self, pixels: Tensor) -> Tensor:
        """The posterior's parameters. No randomness: this is what the cache keeps."""

    def sample_latents(self, encoded: Tensor) -> Tensor:
        """Latents drawn from that posterior, scaled to about unit variance.

        With a cache, the module may be on the CPU while `encoded` is on the device.
        """

    def decode(self, latents: Tensor) -> Tensor:
        """Pixels from scaled latents."""


class FittableAutoEncoder(AutoEncoder, Protocol):
    """An autoencoder that `auto_encoder.fit_steps` can fit."""

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstruction from a posterior sample, and the KL term `[batch]`."""

    def calibrate(self, encoded: Tensor) -> None:
        """Measure the latent scale on these `encode` outputs, and keep it in the state dict."""


class Diffusion(Protocol):
    """A `DIFFUSION`: a noising process with its loss and its sampler.

    For the held-out loss by band, it also has `num_timesteps` and `loss_at(denoise, x0, levels)`, where
    `levels`, `[batch]`, run from 0 to 1.
    """

    def loss(self, denoise: Denoise, x0: Tensor) -> Tensor:
        """The loss of each sample, `[batch]`. Timesteps and noise come from torch's global generator."""

    def sample(
        self, denoise: Denoise, noise: Tensor, *, steps: int | None, generators: Sequence[torch.Generator]
    ) -> Tensor:
        """Turn `noise` into a sample. Further noise comes from `generators`: one per item, on the CPU."""
