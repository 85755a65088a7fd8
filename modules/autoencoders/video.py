"""The base of the open video models' autoencoders, which also encode the picture that a clip starts with."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...utils.devices import to_device
from ...utils.errors import UserError
from ...utils.interfaces.components import Opening
from ...utils.weights import on_meta
from ..pixels import to_pixels
from ..pretrained.hub import find, library_class, pipeline_index
from .variational import TILE_PARTS, DiffusersAutoEncoder

KEY = "auto_encoder.pretrained"


class VideoAutoEncoder(DiffusersAutoEncoder):
    """A subclass sets its compressions, and says how its network is tiled and its latents are scaled."""

    network_class: ClassVar[str]  # diffusers'
    image_encoder: Any

    def __init__(self, pretrained: str, posterior: dict[str, Any] | None) -> None:
        super().__init__(posterior)
        self.source = source = find(KEY, pretrained, "vae")
        if source:
            self.open_network(partial(source.load_diffusers, self.network_class), source.files)
        else:
            self.open_network(library_class("diffusers", self.network_class))

    @property
    def tile_multiple(self) -> int:  # type: ignore[override]
        return TILE_PARTS * self.spatial_compression

    def normalised(self, latents: Tensor) -> Tensor:
        """Latents of the posterior, as the denoiser takes them. It may not use the network's weights."""
        raise NotImplementedError

    def decode_clip(self, latents: Tensor) -> Tensor:
        raise NotImplementedError

    def encode_clip(self, pixels: Tensor) -> Tensor:
        parameters: Tensor = self.network.encode(pixels).latent_dist.parameters
        return parameters

    def enable_tiles(self, side: int, decoding: bool) -> None:
        stride = side - side // TILE_PARTS
        self.network.enable_tiling(
            side, side, tile_sample_stride_height=stride, tile_sample_stride_width=stride
        )

    def encode(self, pixels: Tensor) -> Tensor:
        """The posterior's parameters, `[batch, 2 * latent_channels, frames, height, width]`."""
        if ((frames := pixels.shape[2]) - 1) % (step := self.temporal_compression):  # it would drop the rest
            raise UserError(f"{type(self).__name__} takes {step}k+1 frames, which {frames} is not")
        return self._each_clip(self.encode_clip, pixels, decoding=False)

    def sample_latents(self, encoded: Tensor) -> Tensor:
        return self.normalised(self.posterior_of(encoded).sample())

    def decode(self, latents: Tensor) -> Tensor:
        return self._each_clip(self.decode_clip, latents, decoding=True)

    def _each_clip(self, function: Callable[[Tensor], Tensor], clips: Tensor, decoding: bool) -> Tensor:
        """One at a time, to bound the memory, and in float32, which diffusers advises for these networks."""
        self.network.disable_tiling()
        if self.tile_size:
            self.enable_tiles(self.tile_size, decoding)
        with torch.autocast(clips.device.type, enabled=False):
            return torch.cat([function(clip) for clip in clips.float().split(1)])

    def encode_opening(self, pictures: Tensor, frames: int) -> Opening:
        """`pictures` may be on the host, where an image encoder's preprocessor works."""
        pixels = to_pixels(to_device(pictures, device := self.network.device)[:, None])
        encoded = self.encode(F.pad(pixels, (0, 0, 0, 0, 0, frames - 1)))
        latents = self.normalised(self.posterior_of(encoded).mode()).contiguous()
        if not self.feature_shape:
            return Opening(latents)
        inputs = self._processor(
            images=[*pictures.cpu().numpy()], input_data_format="channels_last", return_tensors="pt"
        )
        with torch.autocast(device.type, enabled=False):
            return Opening(latents, self.features_of(to_device(inputs.pixel_values, device)))

    def features_of(self, pixels: Tensor) -> Tensor:
        """The image encoder's, from what its preprocessor gave."""
        raise NotImplementedError

    def add_image_encoder(self, pretrained: str, classes: dict[str, str], processor: str) -> None:
        """That of the pipeline, as the class of its `model_type`. `processor` names its preprocessor."""
        pipeline_index(KEY, pretrained)  # so that a dry run reads the configs of a hub name too
        source, self._processor_name = find(KEY, pretrained, "image_encoder"), processor
        assert source is not None
        if source.model_type not in classes:
            raise UserError(f"{KEY}: {pretrained} should have an image_encoder of the type {min(classes)}")
        is_projected = "WithProjection" in str(source.config.get("architectures"))
        cls = library_class("transformers", classes[source.model_type] + "WithProjection" * is_projected)
        self.open_network(partial(source.load, cls), source.files, "image_encoder")
        config = self.image_encoder.config
        self.feature_shape = (config.image_size // config.patch_size) ** 2 + 1, config.hidden_size
        self._processor: Any = None if on_meta() else source.load_image_processor(processor)

    def save_weights(self, folder: Path) -> Path:
        if not self.feature_shape:
            return super().save_weights(folder)
        for name, part in self.to_diffusers().items():
            part.save_pretrained(folder / name)
        return folder

    def to_diffusers(self) -> dict[str, Any]:
        parts = super().to_diffusers()
        if self.feature_shape:
            parts |= {"image_encoder": self.image_encoder, self._processor_name: self._processor}
        return parts
