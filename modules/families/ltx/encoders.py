"""LTX-Video's autoencoder and its use of T5."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....utils.interfaces.components import TextEmbedding
from ....utils.registry import AUTO_ENCODER, EMBEDDER
from ...autoencoders.video import VideoAutoEncoder
from ...embedders.transformers import T5Embedder, cleaned


@AUTO_ENCODER.register_class()
class AutoencoderKLLTXVideo(VideoAutoEncoder):
    """A clip of 8k+1 frames gives k+1 latent frames. A decoder that takes a timestep is given 0.

    Args:
        pretrained: a diffusers folder or hub name.
        posterior: a `DISTRIBUTION` spec; `DiagonalGaussian` by default.
    """

    network_class = "AutoencoderKLLTXVideo"

    def __init__(self, pretrained: str, posterior: dict[str, Any] | None = None) -> None:
        super().__init__(pretrained, posterior)
        self.latent_channels = self.network.config.latent_channels
        self.spatial_compression = self.network.spatial_compression_ratio
        self.temporal_compression = self.network.temporal_compression_ratio

    def encode_clip(self, pixels: Tensor) -> Tensor:
        """Normalised already, since the statistics are among the weights, which a full cache spares."""
        (mean, log_variance), (centre, scale) = super().encode_clip(pixels).chunk(2, 1), self._statistics()
        return torch.cat([(mean - centre) / scale, log_variance - 2 * scale.log()], dim=1)

    def normalised(self, latents: Tensor) -> Tensor:
        return latents

    def decode_clip(self, latents: Tensor) -> Tensor:
        centre, scale = self._statistics()
        timestep = latents.new_zeros(1) if self.network.config.timestep_conditioning else None
        pixels: Tensor = self.network.decode(latents * scale + centre, timestep).sample
        return pixels

    def _statistics(self) -> tuple[Tensor, Tensor]:
        scale = self.network.latents_std / self.network.config.scaling_factor
        return self.network.latents_mean.view(-1, 1, 1, 1), scale.view(-1, 1, 1, 1)


@EMBEDDER.register_class()
class LTXEmbedder(T5Embedder):
    """`T5Embedder` as LTX-Video's pipelines run it: T5 attends to the padding, and the denoiser does not."""

    def forward(self, texts: Sequence[str]) -> TextEmbedding:
        states, mask = self.encode([*map(cleaned, texts)] if self.clean_text else texts, hide_padding=False)
        return TextEmbedding(states.masked_fill(~mask[..., None], 0), mask)
