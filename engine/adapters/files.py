"""Finds and opens adapter files: ours, diffusers', peft's, ComfyUI's and kohya's."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor

from ...utils.deferred import loaded
from ...utils.errors import UserError, first_sentence
from ...utils.layer_names import expert_in
from ...utils.weights import TORCH_SUFFIXES, open_state
from ..checkpoint.stored import MANIFEST

EXPERT = "expert"  # in our metadata: `high`, `low`, or empty
DIFFUSERS_SETTINGS, PEFT_SETTINGS = "lora_adapter_metadata", "adapter_config.json"
KEY = re.compile(
    r"(?P<layer>.+?)(?:\.(?P<alpha>alpha)"
    r"|[._]lora(?:_linear_layer)?[._](?:(?P<down>A|down)|B|up)(?:\.default)?(?:\.weight)?)"
)
ANY_KIND = re.compile(r"lora|lokr_|hada_|\.(alpha|diff|diff_b)$")  # so that the others are refused by name


class Adapter(NamedTuple):
    """It adds `scale * up @ down` to a layer's weight. Both are float32 matrices."""

    down: Tensor
    up: Tensor
    scale: float


class AdapterFile(NamedTuple):
    path: Path
    adapters: Mapping[str, Adapter]  # by the file's names for their layers
    others: Mapping[str, Tensor]
    expert: str


def adapter_files(path: Path) -> list[Path]:
    """The file itself, or those in a folder that is no run. Other weights give none."""
    if not path.is_dir():
        return [path] * _holds_adapters(path)
    if (path / MANIFEST).exists() or (path / "checkpoints").exists():
        return []
    return [file for file in sorted(path.iterdir()) if file.name[0] != "." and _holds_adapters(file)]


def _holds_adapters(path: Path) -> bool:
    suffix = path.suffix.lower()
    is_likely = suffix in TORCH_SUFFIXES and re.search("lora|adapter", path.name.lower())  # these open slowly
    if not (path.is_file() and (suffix == ".safetensors" or is_likely)):
        return False
    names = open_state(path)
    return EXPERT in _metadata(path) or 2 * sum(bool(ANY_KIND.search(name)) for name in names) > len(names)


def open_adapters(path: Path) -> AdapterFile:
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    others = {}
    for key, tensor in open_state(path).items():
        if match := KEY.fullmatch(key):
            role = "alpha" if match["alpha"] else "down" if match["down"] else "up"
            found[match["layer"]][role] = loaded(tensor).float()
        else:
            others[key] = tensor
    metadata = _metadata(path)
    settings = _peft_settings(path, metadata)
    adapters = {layer: _adapter(path, layer, tensors, settings) for layer, tensors in found.items()}
    return AdapterFile(path, adapters, others, metadata.get(EXPERT) or expert_in(path.stem))


def _adapter(path: Path, layer: str, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Adapter:
    if lacking := {"down", "up"} - tensors.keys():
        raise UserError(f"{path}: the adapter of {layer} lacks its '{min(lacking)}' matrix")
    down, up, alpha = tensors["down"], tensors["up"], tensors.get("alpha")
    if min(down.ndim, up.ndim) < 2 or not 0 < len(down) == up.shape[1:].numel():
        raise UserError(
            f"{path}: the matrices of {layer}, {list(down.shape)} and {list(up.shape)}, do not pair"
        )
    if alpha is not None and alpha.numel() != 1:
        raise UserError(f"{path}: the alpha of {layer} should be one number")
    try:
        scale = _peft_scale(layer, len(down), settings) if alpha is None else float(alpha) / len(down)
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise UserError(f"{path}: peft's settings for it are not valid ({first_sentence(error)})") from error
    if not (math.isfinite(scale) and down.isfinite().all() and up.isfinite().all()):
        raise UserError(f"{path}: the adapter of {layer} has values or an alpha that are not finite")
    return Adapter(down.flatten(1), up.flatten(1), scale)


def _peft_scale(layer: str, rank: int, settings: Mapping[str, Any]) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for ending, alpha in patterns if re.fullmatch(rf"(.*\.)?({ending.lstrip('^')})", layer))
    alpha = float(next(own, settings.get("lora_alpha", rank)))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _peft_settings(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    """diffusers keeps the alpha in the file's metadata, and peft in a file beside it."""
    source = path if DIFFUSERS_SETTINGS in metadata else path.with_name(PEFT_SETTINGS)
    if source != path and not (path.stem == "adapter_model" and source.is_file()):
        return {}
    try:
        settings = dict(json.loads(metadata[DIFFUSERS_SETTINGS] if source == path else source.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"{source}: cannot read the adapters' settings ({first_sentence(error)})") from error
    return {re.sub(r"^(transformer|unet)\.", "", str(key)): value for key, value in settings.items()}


def _metadata(path: Path) -> dict[str, str]:
    if path.suffix.lower() != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}
