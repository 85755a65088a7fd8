"""HunyuanVideo 1.5's autoencoder, with SigLIP where it starts from a picture, and its text encoders."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from .....utils.interfaces.components import TextEmbedding
from .....utils.registry import AUTO_ENCODER, EMBEDDER
from ....autoencoders.variational import TILE_PARTS
from ....embedders.pair import EncoderPair, require_past_template
from ....embedders.transformers import Precision
from ....pretrained.hub import library_class, sibling_config
from ..encoders import AutoencoderKLHunyuanVideo

TEXT_LENGTH, GLYPH_LENGTH = 1000, 256


@AUTO_ENCODER.register_class()
class AutoencoderKLHunyuanVideo15(AutoencoderKLHunyuanVideo):
    """A clip of 4k+1 frames gives k+1 latent frames. It brings its pipeline's image encoder, if any.

    Args:
        pretrained: a diffusers folder or hub name.
        posterior: a `DISTRIBUTION` spec; `DiagonalGaussian` by default.
    """

    network_class = "AutoencoderKLHunyuanVideo15"
    most_frames = None

    def __init__(self, pretrained: str, posterior: dict[str, Any] | None = None) -> None:
        super().__init__(pretrained, posterior)
        if self.source and sibling_config(self.source, "image_encoder", "config.json"):
            classes = {"siglip_vision_model": "SiglipVisionModel"}
            self.add_image_encoder(self.source.name, classes, "feature_extractor")

    def encode_clip(self, pixels: Tensor) -> Tensor:
        self.network.encoder.mid_block.attentions[0].prepare_causal_attention_mask = _earlier_frames
        return super().encode_clip(pixels)

    def decode_clip(self, latents: Tensor) -> Tensor:
        self.network.decoder.mid_block.attentions[0].prepare_causal_attention_mask = _earlier_frames
        return super().decode_clip(latents)

    def enable_tiles(self, side: int, decoding: bool) -> None:
        latents = side // self.spatial_compression
        self.network.enable_tiling(side, side, latents, latents, 1 / TILE_PARTS)

    def features_of(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.image_encoder(pixels).last_hidden_state
        return features


def _earlier_frames(frames: int, area: int, dtype: Any, device: torch.device, batch_size: Any) -> Tensor:
    """The attention mask, which diffusers fills in a row at a time: 49,000 kernels for a clip at 480p."""
    frame = torch.arange(frames * area, device=device) // area
    return frame[:, None] >= frame


@EMBEDDER.register_class()
class HunyuanVideo15Embedder(EncoderPair):
    """Qwen2.5-VL on the text, and ByT5, as `glyphs` and `glyph_mask`, on what the text has in quotes.

    Args:
        pretrained: a diffusers pipeline.
        max_length: tokens per text; longer texts are cut.
        dtype: the precision of the encoders' weights and arithmetic.
    """

    encoders = {"qwen2_5_vl_text": "Qwen2_5_VLTextModel"}, {"t5": "T5EncoderModel"}

    def __init__(
        self, pretrained: str, max_length: PositiveInt = TEXT_LENGTH, dtype: Precision = "fp32"
    ) -> None:
        super().__init__(pretrained, max_length, dtype)

    def embed(self, text: str) -> TextEmbedding:
        stock, device = library_class("diffusers", "HunyuanVideo15Pipeline"), self.network.device
        # These two hold the chat template and the rule for quotes.
        states, mask = stock._get_mllm_prompt_embeds(
            self.network, self.tokenizers[0], text, device, self.max_length
        )
        require_past_template(int(mask.sum()))
        glyphs, glyph_mask = stock._get_byt5_prompt_embeds(
            self.tokenizers[1], self.network_2, text, device, GLYPH_LENGTH
        )
        states, glyphs = (
            t.masked_fill(m[..., None] == 0, 0) for t, m in ((states, mask), (glyphs, glyph_mask))
        )
        return TextEmbedding(states, mask, glyphs=glyphs, glyph_mask=glyph_mask)

    def blank(self) -> TextEmbedding:
        states, glyphs = (
            self.zeros(self.max_length, self.dim),
            self.zeros(GLYPH_LENGTH, self.network_2.config.d_model),
        )
        return TextEmbedding(states, states[..., 0].bool(), glyphs=glyphs, glyph_mask=glyphs[..., 0].bool())
