"""LoRA adapters as diffusers' `load_lora_weights` reads them."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from ...engine.checkpoint.stored import for_saving
from ...engine.setup.lora import DOWN, UP, adapted_layers
from ..opened import Opened

log = logging.getLogger(__name__)

FILE = "pytorch_lora_weights.safetensors"


def write_adapters(run: Opened, parts: Mapping[str, Any], folder: Path) -> None:
    """`parts` are the model's counterparts in diffusers, by their names in a pipeline."""
    paths = {id(module): path for path, module in run.model.named_modules()}
    prefixes = {f"{paths[id(part)]}.": name for name, part in parts.items() if id(part) in paths}
    tensors = {}
    for layer in adapted_layers(run.adapters):
        prefix = next(filter(layer.startswith, prefixes), None)
        if prefix is None:
            log.warning("The adapters are exported merged only, since diffusers has other layer names")
            return
        name = f"{prefixes[prefix]}.{layer.removeprefix(prefix)}"
        down, up = run.adapters[layer + DOWN], run.adapters[layer + UP]
        tensors[f"{name}.lora_A.weight"] = down
        # A file without an alpha has a scale of 1, so this holds for readers that ignore metadata too.
        tensors[f"{name}.lora_B.weight"] = up * (run.cfg.lora.alpha / len(down))
    save_file(for_saving(tensors), folder / FILE, metadata={"format": "pt"})
    log.info("The exported model has the adapters merged in. %s has them alone, for the base model", FILE)
