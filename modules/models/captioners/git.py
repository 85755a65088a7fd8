"""GIT, for captioning."""

from typing import Any

from torch import Tensor

from ....utils.config.vgen.keys import CLIP_MEAN, CLIP_STD
from ....utils.registry import MODEL
from ...pretrained.vision import Kind, normalised, open_network
from .published import PublishedCaptioner

KIND = Kind("git", "GitForCausalLM", CLIP_MEAN, CLIP_STD)


@MODEL.register_class()
class GitCaptioner(PublishedCaptioner):
    """GIT (Wang et al. 2022): one decoder over the picture's tokens and the caption's.

    Args:
        pretrained: a hub name or a transformers folder, with its tokenizer.
    """

    def __init__(
        self, pretrained: str = "microsoft/git-base", network_config: dict[str, Any] | None = None
    ) -> None:
        opened = open_network("model.pretrained", pretrained, KIND, (network_config or {}).get("decoder"))
        super().__init__(opened, opened.network.config)
        self.network = opened.network

    def forward(self, pixels: Tensor, written: Tensor) -> Tensor:
        states = self.network.git(
            written, pixel_values=self._input(pixels), use_cache=False
        ).last_hidden_state
        logits: Tensor = self.network.output(states[:, -written.shape[1] :])
        return logits

    def caption(self, pixels: Tensor, beams: int, max_tokens: int, length_penalty: float) -> list[str]:
        return self._generate(
            self.network, beams, max_tokens, length_penalty, pixel_values=self._input(pixels)
        )

    def _input(self, pixels: Tensor) -> Tensor:
        return normalised(
            pixels, self.network.config.vision_config.image_size, self.network_config["decoder"]
        )
