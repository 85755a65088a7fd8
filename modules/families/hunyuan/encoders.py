"""HunyuanVideo's autoencoder and text encoders."""

from typing import Any

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from ....utils.devices import to_device
from ....utils.interfaces.components import TextEmbedding
from ....utils.libraries import library
from ....utils.registry import AUTO_ENCODER, EMBEDDER
from ...autoencoders.video import VideoAutoEncoder
from ...embedders.pair import EncoderPair, require_past_template
from ...embedders.transformers import Precision

TEXT_LENGTH, CLIP_LENGTH = 256, 77


@AUTO_ENCODER.register_class()
class AutoencoderKLHunyuanVideo(VideoAutoEncoder):
    """A clip of 4k+1 frames gives k+1 latent frames. diffusers blends pieces of 17 frames.

    Args:
        pretrained: a diffusers folder or hub name.
        posterior: a `DISTRIBUTION` spec; `DiagonalGaussian` by default.
    """

    network_class = "AutoencoderKLHunyuanVideo"
    most_frames: int | None = 17

    def __init__(self, pretrained: str, posterior: dict[str, Any] | None = None) -> None:
        super().__init__(pretrained, posterior)
        config = self.network.config
        self.latent_channels, self._scale = config.latent_channels, float(config.scaling_factor)
        self.spatial_compression = config.spatial_compression_ratio
        self.temporal_compression = config.temporal_compression_ratio

    def normalised(self, latents: Tensor) -> Tensor:
        return latents * self._scale

    def decode_clip(self, latents: Tensor) -> Tensor:
        pixels: Tensor = self.network.decode(latents / self._scale).sample
        return pixels


@EMBEDDER.register_class()
class HunyuanVideoEmbedder(EncoderPair):
    """Llama's third state from the end, without the pipeline's template, and CLIP's vector as `pooled`.

    Args:
        pretrained: a diffusers pipeline.
        max_length: tokens per text; longer texts are cut.
        dtype: the precision of the encoders' weights and arithmetic.
    """

    encoders = {"llama": "LlamaModel"}, {"clip_text_model": "CLIPTextModel"}

    def __init__(
        self, pretrained: str, max_length: PositiveInt = TEXT_LENGTH, dtype: Precision = "fp32"
    ) -> None:
        super().__init__(pretrained, max_length, dtype)

    def embed(self, text: str) -> TextEmbedding:
        stock = library("diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video").DEFAULT_PROMPT_TEMPLATE
        cut, options = stock["crop_start"], {"truncation": True, "return_tensors": "pt"}
        # Llama looks only back, so it needs no padding.
        ids = self.tokenizers[0](stock["template"].format(text), max_length=cut + self.max_length, **options)
        require_past_template(ids.input_ids.shape[1] - cut)
        clip_ids = self.tokenizers[1](text, padding="max_length", max_length=CLIP_LENGTH, **options)
        ids, clip_ids = (to_device(found.input_ids, self.network.device) for found in (ids, clip_ids))
        states = self.network(ids, output_hidden_states=True, use_cache=False).hidden_states[-3][:, cut:]
        padding = self.max_length - states.shape[1]
        mask = F.pad(states.new_ones(states.shape[:2]), (0, padding))
        pooled = self.network_2(clip_ids).pooler_output
        return TextEmbedding(F.pad(states, (0, 0, 0, padding)), mask, pooled=pooled)

    def blank(self) -> TextEmbedding:
        states = self.zeros(self.max_length, self.dim)
        return TextEmbedding(
            states, states[..., 0].bool(), pooled=self.zeros(self.network_2.config.hidden_size)
        )
