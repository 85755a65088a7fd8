"""The causal 3D autoencoders of Wan, through diffusers."""

from typing import Any

import torch
from torch import Tensor, nn

from ....utils.devices import to_device
from ....utils.errors import UserError
from ....utils.registry import AUTO_ENCODER
from ...autoencoders.video import VideoAutoEncoder


@AUTO_ENCODER.register_class()
class AutoencoderKLWan(VideoAutoEncoder):
    """A clip of 4k+1 frames gives k+1 latent frames, none of which depends on later pixels.

    Args:
        pretrained: a diffusers folder or hub name. A dry run of a hub name assumes Wan 2.1's architecture.
        posterior: a `DISTRIBUTION` spec; `DiagonalGaussian` by default.
    """

    network_class = "AutoencoderKLWan"
    temporal_compression = 4
    is_causal = True

    mean: Tensor
    deviation: Tensor

    def __init__(self, pretrained: str, posterior: dict[str, Any] | None = None) -> None:
        super().__init__(pretrained, posterior)
        config, source = self.network.config, self.source
        self.latent_channels = config.z_dim
        self.spatial_compression = 2 ** (len(config.dim_mult) - 1) * (config.patch_size or 1)
        if 2 ** sum(config.temperal_downsample) != self.temporal_compression:
            raise UserError(f"{source}: should halve the frames twice, as diffusers' encoder assumes")
        for name, key in {"mean": "latents_mean", "deviation": "latents_std"}.items():
            if len(config[key]) != config.z_dim:
                raise UserError(f"{source}: {key} should have {config.z_dim} values, one per latent channel")
            self.register_buffer(name, torch.tensor(config[key], dtype=torch.float32).view(-1, 1, 1, 1))

    def encode_clip(self, pixels: Tensor) -> Tensor:
        with self.network.quant_conv.register_forward_hook(_frame_by_frame):
            return super().encode_clip(pixels)

    def normalised(self, latents: Tensor) -> Tensor:
        mean, deviation = (to_device(t, latents.device) for t in (self.mean, self.deviation))
        return (latents - mean) / deviation

    def decode_clip(self, latents: Tensor) -> Tensor:
        pixels: Tensor = self.network.decode(latents * self.deviation + self.mean).sample
        return pixels

    def enable_tiles(self, side: int, decoding: bool) -> None:
        unit = 1 if decoding else self.network.config.patch_size or 1  # its encoder measures them in patches
        super().enable_tiles(side // unit, decoding)
        # diffusers takes this from a config key that need not agree with the architecture.
        self.network.spatial_compression_ratio = self.spatial_compression


@AUTO_ENCODER.register_class()
class AutoencoderKLWanWithCLIP(AutoencoderKLWan):
    """With the image encoder of Wan 2.1's image-to-video pipelines. `pretrained` is one of those."""

    def __init__(self, pretrained: str, posterior: dict[str, Any] | None = None) -> None:
        super().__init__(pretrained, posterior)
        self.add_image_encoder(pretrained, {"clip_vision_model": "CLIPVisionModel"}, "image_processor")

    def features_of(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.image_encoder(pixels, output_hidden_states=True).hidden_states[-2]
        return features


def _frame_by_frame(layer: nn.Module, inputs: tuple[Tensor, ...], whole: Tensor) -> Tensor:
    """Only this small layer takes all frames at once, and its rounding would depend on their number."""
    frames = (frame.clone(memory_format=torch.contiguous_format) for frame in inputs[0].split(1, dim=2))
    return torch.cat([layer.forward(frame) for frame in frames], dim=2)
