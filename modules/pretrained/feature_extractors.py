"""Frozen networks of the transformers library that describe frames, for conditions and metrics."""

import json
from collections.abc import Callable, Sequence
from inspect import signature
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.errors import UserError
from .hub import Published, find, library_class
from .vision import preprocessor_config, published_statistics

CHUNK = 16  # frames that pass at a time


def cover(pixels: Tensor, height: int, width: int, mode: str = "bicubic") -> Tensor:
    """Scale `[n, 3, height, width]` in [-1, 1] to cover this size, then crop the centre."""
    scale = max(height / pixels.shape[2], width / pixels.shape[3])
    scaled = [round(side * scale) for side in pixels.shape[2:]]
    pixels = F.interpolate(pixels, scaled, mode=mode, antialias=mode == "bicubic").clamp(-1, 1)
    top, left = (scaled[0] - height) // 2, (scaled[1] - width) // 2
    return pixels[:, :, top : top + height, left : left + width]


class Observer(nn.Module):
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
        network_class = self._network_class(self.source)
        # ViT's pooler is not published, and nothing here reads it.
        options: Any = (
            {"add_pooling_layer": False} if "add_pooling_layer" in signature(network_class).parameters else {}
        )
        self.network = self.source.load(network_class, **options).eval().requires_grad_(False)
        self._preprocessor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        self._preprocessor |= {f"image_{k}": v for k, v in published_statistics(self.source).items()}
        self.side = _input_side(self.source)

    @property
    def preprocessing(self) -> str:
        mean, std = self._preprocessor.values()
        return f"bicubic scaling to cover {self.side}x{self.side}, centre crop, mean {mean}, deviation {std}"

    def each_frame(self, function: Callable[[Tensor], Tensor], clips: Tensor, crop: bool = True) -> Tensor:
        """`function` of each frame of `[batch, 3, frames, height, width]`: `[batch, frames, ...]`."""
        mean, std = (
            torch.tensor(values).view(-1, 1, 1).to(clips.device, non_blocking=True)
            for values in self._preprocessor.values()
        )
        results = []
        for chunk in clips.float().transpose(1, 2).flatten(0, 1).split(CHUNK):
            size = self.side, self.side
            sized = (
                cover(chunk, *size) if crop else F.interpolate(chunk, size, mode="bicubic", antialias=True)
            )
            results.append(function(((sized.clamp(-1, 1) + 1) / 2 - mean) / std).float())
        return torch.stack(torch.cat(results).chunk(len(clips)))

    def save_weights(self, folder: Path) -> Path:
        """Write the folder that, given as `pretrained`, rebuilds this."""
        self.network.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps(self._preprocessor | {"size": self.side}))
        return folder

    def _network_class(self, source: Published) -> Any:
        configs, models = (library_class("transformers", name) for name in ("CONFIG_MAPPING", self.table))
        kind = str(source.config.get("model_type", ""))
        if kind not in configs or configs[kind] not in models or not self._takes(kind, models[configs[kind]]):
            raise UserError(f"{source}: should be {self.purpose}, and is {kind or 'of no type'}")
        return models[configs[kind]]

    def _takes(self, kind: str, network_class: Any) -> bool:
        return True


def _input_side(source: Published) -> int:
    config = preprocessor_config(source)
    size = (config.get("do_center_crop") and config.get("crop_size")) or config.get("size")
    size = size or source.config.get("vision_config", source.config).get("image_size", 224)
    return int(min(filter(None, size.values())) if isinstance(size, dict) else size)


class FrameFeatures(Observer):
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

    def _takes(self, kind: str, network_class: Any) -> bool:
        return getattr(network_class, "main_input_name", None) == "pixel_values"


class Clip(Observer):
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

    def tokenizer(self) -> Any:
        assert self.source is not None
        with self.source.reading():
            return library_class("transformers", "AutoTokenizer").from_pretrained(self.source.name)

    def texts(self, tokenizer: Any, texts: Sequence[str]) -> Tensor:
        """`[batch, dim]`."""
        most = self.network.config.text_config.max_position_embeddings
        tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=most, return_tensors="pt")
        tokens = tokens.to(self.network.device)
        pooled = self.network.text_model(tokens.input_ids, tokens.attention_mask).pooler_output
        return F.normalize(self.network.text_projection(pooled), dim=-1)

    def _takes(self, kind: str, network_class: Any) -> bool:
        return kind == "clip"
