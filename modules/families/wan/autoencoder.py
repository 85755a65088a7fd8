"""The causal 3D autoencoder of Wan 2.1, through diffusers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....utils.devices import to_device
from ....utils.errors import UserError
from ....utils.registry import AUTO_ENCODER
from ...autoencoders.variational import TILE_PARTS, DiffusersAutoEncoder
from ...pretrained.hub import find, library_class

NETWORK = "AutoencoderKLWan"


@AUTO_ENCODER.register_class()
class AutoencoderKLWan(DiffusersAutoEncoder):
    """A clip of 4k+1 frames gives k+1 latent frames, none of which depends on later pixels.

    Args:
        pretrained: a diffusers folder or hub name. A dry run of a hub name assumes Wan 2.1's architecture.
        posterior: a `DISTRIBUTION` spec; `DiagonalGaussian` by default.
    """

    temporal_compression = 4
    is_causal = True

    mean: Tensor
    deviation: Tensor

    def __init__(self, pretrained: str, posterior: dict[str, Any] | None = None) -> None:
        super().__init__(posterior)
        source = find("auto_encoder.pretrained", pretrained, "vae")
        if source:
            self.open_network(partial(source.load_diffusers, NETWORK), source.files)
        else:
            self.open_network(library_class("diffusers", NETWORK))

        config = self.network.config
        self.latent_channels = config.z_dim
        self.spatial_compression = 2 ** (len(config.dim_mult) - 1) * (config.patch_size or 1)
        self.tile_multiple = TILE_PARTS * self.spatial_compression
        if 2 ** sum(config.temperal_downsample) != self.temporal_compression:
            raise UserError(f"{source}: should halve the frames twice, as diffusers' encoder assumes")
        for name, key in {"mean": "latents_mean", "deviation": "latents_std"}.items():
            if len(config[key]) != config.z_dim:
                raise UserError(f"{source}: {key} should have {config.z_dim} values, one per latent channel")
            self.register_buffer(name, torch.tensor(config[key], dtype=torch.float32).view(-1, 1, 1, 1))

    def encode(self, pixels: Tensor) -> Tensor:
        """The posterior's parameters, `[batch, 2 * latent_channels, frames, height, width]`."""
        if (frames := pixels.shape[2]) % self.temporal_compression != 1:  # the network would drop the rest
            raise UserError(f"Wan's autoencoder takes 4k+1 frames, which {frames} is not")
        self._set_tiles(self.network.config.patch_size or 1)  # diffusers measures these ones in patches
        with self.network.quant_conv.register_forward_hook(_frame_by_frame):
            return _each_clip(lambda clip: self.network.encode(clip).latent_dist.parameters, pixels)

    def sample_latents(self, encoded: Tensor) -> Tensor:
        mean, deviation = (to_device(t, encoded.device) for t in (self.mean, self.deviation))
        return (self.posterior_of(encoded).sample() - mean) / deviation

    def decode(self, latents: Tensor) -> Tensor:
        self._set_tiles(1)
        return _each_clip(lambda clip: self.network.decode(clip).sample, latents * self.deviation + self.mean)

    def _set_tiles(self, unit: int) -> None:
        self.network.disable_tiling()
        if self.tile_size:
            side = self.tile_size // unit
            self.network.enable_tiling(side, side, *[side - side // TILE_PARTS] * 2)
            # diffusers takes this from a config key that need not agree with the architecture.
            self.network.spatial_compression_ratio = self.spatial_compression


def _frame_by_frame(layer: nn.Module, inputs: tuple[Tensor, ...], whole: Tensor) -> Tensor:
    """Only this small layer takes all frames at once, and its rounding would depend on their number."""
    frames = (frame.clone(memory_format=torch.contiguous_format) for frame in inputs[0].split(1, dim=2))
    return torch.cat([layer.forward(frame) for frame in frames], dim=2)


def _each_clip(function: Callable[[Tensor], Tensor], clips: Tensor) -> Tensor:
    """One at a time, to bound the memory, and in float32, which diffusers advises for this network."""
    with torch.autocast(clips.device.type, enabled=False):
        return torch.cat([function(clip) for clip in clips.float().split(1)])
