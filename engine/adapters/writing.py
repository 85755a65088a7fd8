"""Writes adapters as ComfyUI or diffusers reads them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ...utils.config import Config
from ...utils.interfaces.components import Model
from ...utils.layer_names import Layer
from ..checkpoint.stored import for_saving
from ..setup.lora import DOWN, UP, adapted_layers
from .files import EXPERT, Adapter


def write_named(
    folder: Path, stem: str, model: Model, trained: Mapping[str, Tensor], cfg: Config, step: int
) -> None:
    """A file for each adapted network: in ComfyUI's form if the model has original names, else in diffusers'.

    What `trained` has beside adapters keeps the model's names.
    """
    others = {name: tensor for name, tensor in trained.items() if not name.endswith((DOWN, UP))}
    for part in model.pipeline_parts():
        if not (adapters := adapters_within(trained, part.path, cfg.lora.alpha)):
            continue
        if names := model.original_names:
            tensors = _comfyui_form(adapters, names.layers(model.get_submodule(part.path)))
        else:
            tensors = diffusers_form(adapters, part.name)
        tensors |= {name: tensor for name, tensor in others.items() if name.startswith(part.beside)}
        write_file(folder, stem, part.expert, tensors, cfg, step)


def write_file(
    folder: Path, stem: str, expert: str, tensors: Mapping[str, Tensor], cfg: Config, step: int
) -> Path:
    trigger = cfg.data.get("caption_prefix")
    model = cfg.model or {}
    facts: dict[str, Any] = {
        "base_model": model.get("pretrained"),
        "base_file": model.get(f"file_{expert}" if expert else "file"),
        "base_weights": cfg.init_from,
        "trigger_word": trigger,
        "modelspec.trigger_phrase": trigger,  # where adapter browsers look
        "rank": cfg.lora.rank,
        "alpha": cfg.lora.alpha,
        "step": step,
        **{f"sampling_{key}": value for key, value in student_settings(cfg).items()},
    }
    metadata = {"format": "pt", EXPERT: expert} | {key: str(v) for key, v in facts.items() if v is not None}
    path = folder / f"{stem}{expert and f'_{expert}_noise'}.safetensors"
    path.write_bytes(save(for_saving(tensors), metadata))  # `save_file` would make it private
    return path


def student_settings(cfg: Config) -> dict[str, Any]:
    """How a distilled model must be sampled, for those who take it elsewhere. Others give nothing."""
    diffusion = cfg.diffusion or {}
    sampler = found["type"] if isinstance(found := diffusion.get("sampler"), dict) else found
    if sampler != "consistency" or not diffusion.get("sample_steps") or "guide_scale" not in cfg.task:
        return {}
    return {"sampler": sampler, "steps": diffusion["sample_steps"], "guidance": cfg.task.guide_scale}


def adapters_within(trained: Mapping[str, Tensor], path: str, alpha: float) -> dict[str, Adapter]:
    """Those of one sub-module, by its own names. A convolution's keep their shapes."""
    prefix = path and f"{path}."
    return {
        name.removeprefix(prefix): Adapter(
            down := trained[name + DOWN], trained[name + UP], alpha / len(down)
        )
        for name in adapted_layers(trained)
        if name.startswith(prefix)
    }


def diffusers_form(adapters: Mapping[str, Adapter], part: str) -> dict[str, Tensor]:
    """A file without an alpha has a scale of 1, so this holds for readers that ignore metadata too."""
    prefix, tensors = part and f"{part}.", dict[str, Tensor]()
    for name, (down, up, scale) in adapters.items():
        tensors |= {f"{prefix}{name}.lora_A.weight": down, f"{prefix}{name}.lora_B.weight": up * scale}
    return tensors


def _comfyui_form(adapters: Mapping[str, Adapter], layers: Mapping[str, Layer]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for layer in _covering(set(adapters), layers):
        down, up, scale = _fused(layer, adapters)
        key = f"diffusion_model.{layer.name}"
        tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
        tensors[f"{key}.alpha"] = torch.tensor(scale * len(down))
    return tensors


def _covering(parts: set[str], layers: Mapping[str, Layer]) -> Iterator[Layer]:
    """For each of these parts, the first layer that has it."""
    for layer in layers.values():
        if not parts.isdisjoint(layer.parts):
            parts -= layer.parts.keys()
            yield layer


def _fused(layer: Layer, adapters: Mapping[str, Adapter]) -> Adapter:
    """The parts' ranks add up, and `up` is block-diagonal. A part without an adapter has rows of zeros."""
    own = [adapters[part] for part in layer.parts if part in adapters]
    ups = [adapters[part].up if part in adapters else torch.zeros(n, 0) for part, n in layer.parts.items()]
    up = layer.join([torch.block_diag(*ups)] if len(ups) > 1 else ups)
    return Adapter(torch.cat([adapter.down for adapter in own]), up, own[0].scale)
