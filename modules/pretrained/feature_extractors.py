"""Frozen networks of the transformers library that describe frames, for conditions and metrics."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.errors import UserError
from . import vision
from .hub import find, library_class

CHUNK = 16  # frames that pass at a time


class FeatureExtractor(nn.Module):
    """A published network with its own input size and statistics. A dry run of a hub name has no network."""

    purpose: ClassVar[str]
    #: The name of transformers' table from a config's class to the model's.
    table: ClassVar[str] = "MODEL_MAPPING"

    def __init__(self, key: str, pretrained: str) -> None:
        super().__init__()
        self.name, self.source = pretrained, find(key, pretrained, "")
        self.network: Any = None
        if self.source is None:
            return
        configs, models = (library_class("transformers", name) for name in ("CONFIG_MAPPING", self.table))
        kind = self.source.model_type
        if (
            kind not in configs
            or configs[kind] not in models
            or not self._takes(cls := models[configs[kind]])
        ):
            raise self.source.mismatch(self.purpose)
        self.network = self.source.load(cls, **vision.without_pooler(cls)).eval().requires_grad_(False)
        statistics = vision.published_statistics(self.source)
        self.mean, self.std = (statistics.get(name, list(vision.HALF)) for name in ("mean", "std"))
        config = vision.preprocessor_config(self.source)
        size = (config.get("do_center_crop") and config.get("crop_size")) or config.get("size")
        size = size or vision.image_size(self.source.config)
        self.side = int(min(filter(None, size.values())) if isinstance(size, dict) else size)

    @property
    def preprocessing(self) -> str:
        size = f"{self.side}x{self.side}"
        return f"bicubic scaling to cover {size}, centre crop, mean {self.mean}, deviation {self.std}"

    def each_frame(self, function: Callable[[Tensor], Tensor], clips: Tensor, crop: bool = True) -> Tensor:
        """`function` of each frame of `[batch, 3, frames, height, width]`: `[batch, frames, ...]`."""
        results, size = [], (self.side, self.side)
        for x in clips.float().transpose(1, 2).flatten(0, 1).split(CHUNK):
            x = vision.cover(x, *size) if crop else F.interpolate(x, size, mode="bicubic", antialias=True)
            results.append(function(vision.normalise((x.clamp(-1, 1) + 1) / 2, self.mean, self.std)).float())
        return torch.stack(torch.cat(results).chunk(len(clips)))

    def save_weights(self, folder: Path) -> Path:
        return vision.save_network(self.network, folder, self.mean, self.std, self.side)

    def _takes(self, network_class: Any) -> bool:
        return True


class FrameFeatures(FeatureExtractor):
    """A vector for each frame: the class token, as DINOv2 has one, or else the mean over the picture."""

    purpose = "a vision model such as DINOv2, ViT or ResNet"

    def __init__(self, key: str, pretrained: str) -> None:
        super().__init__(key, pretrained)
        names = (name for name, _ in self.network.named_parameters())
        self._has_class_token = any(name.endswith(("cls_token", "class_embedding")) for name in names)
        try:
            self(torch.zeros(1, 3, 1, self.side, self.side))
        except (ValueError, RuntimeError, TypeError, AttributeError) as error:
            raise UserError(f"{self.source}: does not describe single pictures ({error})") from error

    def forward(self, clips: Tensor) -> Tensor:
        def features(x: Tensor) -> Tensor:
            hidden: Tensor = self.network(pixel_values=x).last_hidden_state
            if hidden.ndim == 4:
                return hidden.mean(dim=(2, 3))
            return hidden[:, 0] if self._has_class_token else hidden.mean(dim=1)

        return self.each_frame(features, clips)

    def _takes(self, network_class: Any) -> bool:
        return getattr(network_class, "main_input_name", None) == "pixel_values"


class Clip(FeatureExtractor):
    """Both towers of CLIP (Radford et al. 2021). Its embeddings have length 1."""

    purpose = "a CLIP model"
    ASSUMED_DIM = 512  # of the base model, for a dry run

    def __init__(self, key: str, pretrained: str) -> None:
        super().__init__(key, pretrained)
        self.dim: int = self.network.config.projection_dim if self.network else self.ASSUMED_DIM

    def frames(self, clips: Tensor) -> Tensor:
        """`[batch, frames, dim]`."""
        tower, projection = self.network.vision_model, self.network.visual_projection
        return F.normalize(self.each_frame(lambda x: projection(tower(x).pooler_output), clips), dim=-1)

    def texts(self, tokenizer: Any, texts: Sequence[str]) -> Tensor:
        """`[batch, dim]`."""
        most = self.network.config.text_config.max_position_embeddings
        tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=most, return_tensors="pt")
        tokens = tokens.to(self.network.device)
        pooled = self.network.text_model(tokens.input_ids, tokens.attention_mask).pooler_output
        return F.normalize(self.network.text_projection(pooled), dim=-1)

    def _takes(self, network_class: Any) -> bool:
        return network_class is library_class("transformers", "CLIPModel")
