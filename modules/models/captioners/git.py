"""GIT, for captioning."""

from importlib.metadata import version
from typing import Any

from torch import Tensor

from ....utils.registry import MODEL
from ...pretrained.vision import CLIP_MEAN, CLIP_STD, Architecture, open_network, preprocess
from .published import PublishedCaptioner

GIT = Architecture("GitForCausalLM", CLIP_MEAN, CLIP_STD)


@MODEL.register_class()
class GitCaptioner(PublishedCaptioner):
    """GIT (Wang et al. 2022): one decoder over the picture's tokens and the caption's.

    Args:
        pretrained: a hub name or a transformers folder, with its tokenizer.
    """

    # Older releases of transformers give GIT's cached steps the wrong positions.
    generates_with_cache = tuple(map(int, version("transformers").split(".")[:2])) >= (5, 19)

    def __init__(
        self, pretrained: str = "microsoft/git-base", network_config: dict[str, Any] | None = None
    ) -> None:
        opened = open_network("model.pretrained", pretrained, GIT, (network_config or {}).get("decoder"))
        super().__init__(opened, opened.network.config)
        self.network = opened.network

    def forward(self, pixels: Tensor, written: Tensor) -> Tensor:
        pixels = preprocess(pixels, self.network_config["decoder"])
        states = self.network.git(written, pixel_values=pixels, use_cache=False).last_hidden_state
        logits: Tensor = self.network.output(states[:, -written.shape[1] :])
        return logits

    def caption(self, pixels: Tensor, beams: int, max_tokens: int, length_penalty: float) -> list[str]:
        pixels = preprocess(pixels, self.network_config["decoder"])
        return self._generate(self.network, beams, max_tokens, length_penalty, pixel_values=pixels)
