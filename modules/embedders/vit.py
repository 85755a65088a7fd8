"""A frozen vision transformer, for captioning."""

import json
from pathlib import Path

from torch import Tensor

from ...utils.interfaces.components import Embedder
from ...utils.registry import EMBEDDER
from ..pretrained.vision import VIT, open_network, preprocess, save_network


@EMBEDDER.register_class()
class ViTEmbedder(Embedder):
    """ViT (Dosovitskiy et al. 2021). It turns pictures into a class token and a token for each patch.

    Args:
        pretrained: a hub name or a transformers folder.
    """

    takes_pictures = True
    statistics: Tensor

    def __init__(self, pretrained: str = "google/vit-base-patch16-224") -> None:
        super().__init__()
        self.network, _, self._settings = open_network("embedder.pretrained", pretrained, VIT)
        self.dim = self.network.config.hidden_size
        # In the state dict, they are part of the hash that checkpoints and the cache check.
        values = json.dumps([self._settings["mean"], self._settings["std"]]).encode()
        self.register_buffer("statistics", self.network.layernorm.weight.new_tensor(list(values)))

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 `[batch, height, width, 3]` to `[batch, tokens, dim]`."""
        tokens: Tensor = self.network(preprocess(pixels, self._settings)).last_hidden_state
        return tokens

    def save_weights(self, folder: Path) -> Path:
        mean, std = self._settings["mean"], self._settings["std"]
        return save_network(self.network, folder, mean, std, self.network.config.image_size)
