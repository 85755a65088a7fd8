"""ViT and GPT-2, joined by cross-attention."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ....utils.errors import UserError
from ....utils.registry import MODEL
from ...pretrained.vision import VIT, Architecture, open_network, preprocess
from .published import PublishedCaptioner

GPT2 = Architecture("GPT2LMHeadModel")


@MODEL.register_class()
class ViTGPT2Captioner(PublishedCaptioner):
    """GPT-2 with a new cross-attention layer in each block, over the features of the frozen `embedder`.

    Args:
        pretrained: GPT-2's hub name or transformers folder, with its tokenizer.
        encoder: with `embedder: null`, a ViT's hub name or folder. It is then trained too.
    """

    def __init__(
        self,
        context_dim: PositiveInt | None = None,
        pretrained: str = "openai-community/gpt2",
        encoder: str | None = None,
        network_config: dict[str, Any] | None = None,
    ) -> None:
        if (context_dim is None) == (encoder is None):
            raise UserError("model.encoder: give either that, to train the ViT, or a frozen embedder")
        stored = network_config or {}
        opened = open_network("model.pretrained", pretrained, GPT2, stored.get("decoder"))
        config = opened.network.config
        super().__init__(opened, config)
        config.add_cross_attention = True
        self.decoder = type(opened.network)(config)
        self.decoder.load_state_dict(opened.network.state_dict(), strict=False)
        self.encoder: Any = None
        if encoder is not None:
            self.encoder, _, settings = open_network("model.encoder", encoder, VIT, stored.get("encoder"))
            self.network_config["encoder"] = settings
        width = context_dim or self.encoder.config.hidden_size
        self.projection = (
            nn.Identity() if width == config.hidden_size else nn.Linear(width, config.hidden_size)
        )

    def forward(self, pictures: Tensor, written: Tensor) -> Tensor:
        seen = self._see(pictures)
        # Without a mask, transformers waits for the device to learn whether the rows hold several texts.
        count, length = written.shape
        causal = torch.full((length, length), -torch.inf, device=written.device).triu(1)
        mask = causal.expand(count, 1, -1, -1)
        output = self.decoder(written, attention_mask=mask, encoder_hidden_states=seen, use_cache=False)
        logits: Tensor = output.logits
        return logits

    def caption(self, pictures: Tensor, beams: int, max_tokens: int, length_penalty: float) -> list[str]:
        seen = self._see(pictures)
        return self._generate(self.decoder, beams, max_tokens, length_penalty, encoder_hidden_states=seen)

    def _see(self, pictures: Tensor) -> Tensor:
        if self.encoder is not None:
            pictures = self.encoder(preprocess(pictures, self.network_config["encoder"])).last_hidden_state
        seen: Tensor = self.projection(pictures)
        return seen
