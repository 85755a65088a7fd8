"""BLIP, for captioning."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....utils.registry import MODEL
from ...pretrained.vision import CLIP_MEAN, CLIP_STD, Architecture, open_network, preprocess
from .published import PublishedCaptioner

BLIP = Architecture("BlipForConditionalGeneration", CLIP_MEAN, CLIP_STD)


@MODEL.register_class()
class BlipCaptioner(PublishedCaptioner):
    """BLIP (Li et al. 2022): a vision transformer, and a text decoder that attends to it.

    Args:
        pretrained: a hub name or a transformers folder, with its tokenizer.
    """

    def __init__(
        self,
        pretrained: str = "Salesforce/blip-image-captioning-base",
        network_config: dict[str, Any] | None = None,
    ) -> None:
        opened = open_network("model.pretrained", pretrained, BLIP, (network_config or {}).get("decoder"))
        text = opened.network.config.text_config
        super().__init__(opened, text, text.bos_token_id)
        self.network = opened.network

    def forward(self, pixels: Tensor, written: Tensor) -> Tensor:
        output = self.network.text_decoder(written, encoder_hidden_states=self._see(pixels), use_cache=False)
        logits: Tensor = output.logits
        return logits

    def caption(
        self, pixels: Tensor, beams: int, max_tokens: int, length_penalty: float, mask: Tensor | None = None
    ) -> list[str]:
        """`mask` is `[height, width]` of any size. Patches where it is mostly 0 are hidden."""
        seen = self._see(pixels, mask)
        decoder = self.network.text_decoder
        return self._generate(decoder, beams, max_tokens, length_penalty, encoder_hidden_states=seen)

    def _see(self, pixels: Tensor, mask: Tensor | None = None) -> Tensor:
        vision = self.network.vision_model
        tokens = vision.embeddings(preprocess(pixels, self.network_config["decoder"]))
        if mask is not None:  # they go before the encoder, in which the other patches would learn of them
            side = vision.config.image_size // vision.config.patch_size
            shown = F.adaptive_avg_pool2d(mask.float()[None], side).flatten().to(tokens.device) >= 0.5
            tokens = torch.cat([tokens[:, :1], tokens[:, 1:][:, shown]], dim=1)
        seen: Tensor = vision.post_layernorm(vision.encoder(inputs_embeds=tokens).last_hidden_state)
        return seen
