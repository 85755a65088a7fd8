"""Networks of the transformers library that look at pictures, rebuilt from what a checkpoint keeps."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.errors import UserError
from .hub import Published, find, library_class, optional_json


class Kind(NamedTuple):
    """One of transformers' architectures."""

    model_type: str
    class_name: str
    mean: Sequence[float] = (0.5, 0.5, 0.5)  # unless a preprocessor's config is published with it
    std: Sequence[float] = (0.5, 0.5, 0.5)
    options: Mapping[str, Any] = {}


VIT = Kind("vit", "ViTModel", options={"add_pooling_layer": False})


class Opened(NamedTuple):
    network: Any
    source: Published | None  # None if the weights are random
    settings: dict[str, Any]  # plain data that, as `stored`, builds the same network again


def open_network(key: str, name: str, kind: Kind, stored: Mapping[str, Any] | None = None) -> Opened:
    """With the weights of `name`, a folder or a hub name, unless `stored` settings are given.

    A dry run of a hub name gets the library's default size, which is that of the base model.
    """
    network_class = library_class("transformers", kind.class_name)
    if stored:
        network = network_class(network_class.config_class.from_dict(dict(stored["config"])), **kind.options)
        _untie(network, stored["tied"])
        return Opened(network, None, dict(stored))
    pixels = {"mean": kind.mean, "std": kind.std}
    if source := find(key, name, ""):
        if (found := source.config.get("model_type")) != kind.model_type:
            raise UserError(f"{source}: should be a {kind.model_type} model, and is {found or 'of no type'}")
        network = source.load(network_class, **kind.options)
        if kind.model_type != "gpt2":
            pixels |= published_statistics(source)
    else:
        network = network_class(network_class.config_class(), **kind.options)
    config = json.loads(network.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    return Opened(network, source, {"config": config, "tied": _tied(network)} | pixels)


def normalised(pixels: Tensor, side: int, settings: Mapping[str, Any]) -> Tensor:
    """uint8 `[batch, height, width, 3]` to a network's input, `[batch, 3, side, side]`."""
    x = pixels.permute(0, 3, 1, 2) / 255
    if x.shape[2:] != (side, side):
        x = F.interpolate(x, (side, side), mode="bicubic", antialias=True).clamp(0, 1)
    mean, std = (
        torch.tensor(settings[name]).view(-1, 1, 1).to(x, non_blocking=True) for name in ("mean", "std")
    )
    return (x - mean) / std


def layers_of(network: nn.Module) -> list[nn.Module]:
    """Its transformer layers."""
    layer_class = library_class("transformers", "GradientCheckpointingLayer")
    return [module for module in network.modules() if isinstance(module, layer_class)]


def preprocessor_config(source: Published) -> dict[str, Any]:
    config = optional_json(source, "", "preprocessor_config.json")
    return config or (optional_json(source, "", "processor_config.json") or {}).get("image_processor", {})


def published_statistics(source: Published) -> dict[str, Any]:
    config = preprocessor_config(source)
    if config.get("do_normalize") is False:
        return {"mean": [0.0], "std": [1.0]}
    return {name: config[f"image_{name}"] for name in ("mean", "std") if config.get(f"image_{name}")}


def _tied(network: nn.Module) -> list[str]:
    """The further names of shared parameters."""
    first = dict(network.named_parameters())
    return [name for name, _ in network.named_parameters(remove_duplicate=False) if name not in first]


def _untie(network: nn.Module, tied: Sequence[str]) -> None:
    """The library leaves weights apart that differ in a file, whatever its config says."""
    for name in set(_tied(network)) - set(tied):
        owner, _, attribute = name.rpartition(".")
        own = nn.Parameter(network.get_parameter(name).detach().clone())
        setattr(network.get_submodule(owner), attribute, own)
