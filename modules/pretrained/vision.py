"""Networks of the transformers library that look at pictures, and the pixels that they expect."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.devices import to_device
from ...utils.published_names import from_published, to_published
from .hub import Published, find, library_class, optional_json

HALF = (0.5, 0.5, 0.5)
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class Architecture(NamedTuple):
    """One of transformers' model classes, with its pixel statistics where none are published."""

    class_name: str
    mean: Sequence[float] = HALF
    std: Sequence[float] = HALF


VIT = Architecture("ViTModel")


class Opened(NamedTuple):
    network: Any
    source: Published | None  # None if the weights are random
    settings: dict[str, Any]  # plain data that, as `stored`, builds the same network again


def open_network(key: str, name: str, kind: Architecture, stored: Mapping[str, Any] | None = None) -> Opened:
    """With the weights of `name`, a folder or a hub name, unless `stored` settings are given.

    A dry run of a hub name gets the library's default size, which is that of the base model.
    """
    cls = library_class("transformers", kind.class_name)
    if stored:
        network = cls(cls.config_class.from_dict(dict(stored["config"])), **without_pooler(cls))
        _untie(network, from_published(network, dict.fromkeys(stored["tied"])))
        return Opened(network, None, dict(stored))
    source, read, pixels = find_network(key, name, kind)
    network = read()
    config = json.loads(network.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    tied = list(to_published(network, dict.fromkeys(_tied(network))))
    return Opened(network, source, {"config": config, "tied": tied} | pixels)


def find_network(
    key: str, name: str, kind: Architecture
) -> tuple[Published | None, Callable[[], Any], dict[str, Any]]:
    """Where the network lies, a function that reads it, and the `mean` and `std` of its pixels."""
    cls, pixels = library_class("transformers", kind.class_name), {"mean": kind.mean, "std": kind.std}
    if not (source := find(key, name, "")):
        return None, partial(cls, cls.config_class(), **without_pooler(cls)), pixels
    if source.model_type != cls.config_class.model_type:
        raise source.mismatch(f"a {cls.config_class.model_type} model")
    if source.model_type != "gpt2":
        pixels |= published_statistics(source)
    return source, partial(source.load, cls, **without_pooler(cls)), pixels


def without_pooler(cls: Any) -> dict[str, Any]:
    """The constructor's options for that. ViT's pooler is not published, and nothing here reads it."""
    return {"add_pooling_layer": False} if "add_pooling_layer" in signature(cls).parameters else {}


def save_network(network: Any, folder: Path, mean: Sequence[float], std: Sequence[float], side: int) -> Path:
    """Write the folder that, given as `pretrained`, rebuilds the network and its preprocessing."""
    network.save_pretrained(folder)
    preprocessor = {"image_mean": mean, "image_std": std, "size": side}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


def preprocessor_config(source: Published) -> dict[str, Any]:
    config = optional_json(source, "", "preprocessor_config.json")
    return config or (optional_json(source, "", "processor_config.json") or {}).get("image_processor", {})


def published_statistics(source: Published) -> dict[str, Any]:
    """Those of `mean` and `std` that its preprocessor has."""
    config = preprocessor_config(source)
    if config.get("do_normalize") is False:
        return {"mean": [0.0], "std": [1.0]}
    return {name: config[f"image_{name}"] for name in ("mean", "std") if config.get(f"image_{name}")}


def image_size(config: Mapping[str, Any]) -> Any:
    """The input size in a model's config."""
    return config.get("vision_config", config).get("image_size", 224)


def normalise(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """`[..., 3, height, width]` in [0, 1], standardised by channel."""
    shift, scale = (
        to_device(torch.tensor(v, dtype=pixels.dtype).view(-1, 1, 1), pixels.device) for v in (mean, std)
    )
    return (pixels - shift) / scale


def preprocess(pictures: Tensor, settings: Mapping[str, Any]) -> Tensor:
    """uint8 `[batch, height, width, 3]` to the input of an `Opened` network, `[batch, 3, side, side]`."""
    x, side = pictures.permute(0, 3, 1, 2) / 255, image_size(settings["config"])
    if x.shape[2:] != (side, side):
        x = F.interpolate(x, (side, side), mode="bicubic", antialias=True).clamp(0, 1)
    return normalise(x, settings["mean"], settings["std"])


def cover(pixels: Tensor, height: int, width: int, mode: str = "bicubic") -> Tensor:
    """Scale `[n, 3, height, width]` in [-1, 1] to cover this size, then crop the centre."""
    scale = max(height / pixels.shape[2], width / pixels.shape[3])
    scaled = [round(side * scale) for side in pixels.shape[2:]]
    pixels = F.interpolate(pixels, scaled, mode=mode, antialias=mode == "bicubic").clamp(-1, 1)
    top, left = (scaled[0] - height) // 2, (scaled[1] - width) // 2
    return pixels[:, :, top : top + height, left : left + width]


def _tied(network: nn.Module) -> list[str]:
    """The further names of shared parameters."""
    first = dict(network.named_parameters())
    return [name for name, _ in network.named_parameters(remove_duplicate=False) if name not in first]


def _untie(network: nn.Module, tied: Iterable[str]) -> None:
    """The library leaves weights apart that differ in a file, whatever its config says."""
    for name in set(_tied(network)) - set(tied):
        owner, _, attribute = name.rpartition(".")
        own = nn.Parameter(network.get_parameter(name).detach().clone())
        setattr(network.get_submodule(owner), attribute, own)
