"""A frozen vision transformer, for captioning."""

import json
from pathlib import Path

from torch import Tensor, nn

from ...utils.registry import EMBEDDER
from ..pretrained.vision import VIT, normalised, open_network


@EMBEDDER.register_class()
class ViTEmbedder(nn.Module):
    """ViT (Dosovitskiy et al. 2021). It turns pictures into a class token and a token for each patch.

    Args:
        pretrained: a hub name or a transformers folder.
    """

    takes_pictures = True
    statistics: Tensor

    def __init__(self, pretrained: str = "google/vit-base-patch16-224") -> None:
        super().__init__()
        self.network, _, self._settings = open_network("embedder.pretrained", pretrained, VIT)
        self.dim: int = self.network.config.hidden_size
        # In the state dict, they are part of the hash that checkpoints and the cache check.
        values = json.dumps([self._settings["mean"], self._settings["std"]]).encode()
        self.register_buffer("statistics", self.network.layernorm.weight.new_tensor(list(values)))

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 `[batch, height, width, 3]` to `[batch, tokens, dim]`."""
        x = normalised(pixels, self.network.config.image_size, self._settings)
        tokens: Tensor = self.network(x).last_hidden_state
        return tokens

    def save_weights(self, folder: Path) -> Path:
        """Write the folder that, given as `pretrained`, rebuilds this embedder."""
        self.network.save_pretrained(folder)
        statistics = {f"image_{name}": self._settings[name] for name in ("mean", "std")}
        (folder / "preprocessor_config.json").write_text(json.dumps(statistics))
        return folder
