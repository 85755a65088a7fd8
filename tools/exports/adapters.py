"""LoRA adapters as diffusers' `load_lora_weights` reads them."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...engine.adapters.writing import adapters_within, diffusers_form, write_file
from ...engine.setup.lora import adapted_layers
from ..opened import Opened

log = logging.getLogger(__name__)

STEM = "pytorch_lora_weights"


def write_adapters(run: Opened, parts: Mapping[str, Any], folder: Path) -> None:
    """`parts` are the model's counterparts in diffusers, by their names in a pipeline."""
    paths = {id(module): path for path, module in run.model.named_modules()}
    names = {paths[id(part)]: name for name, part in parts.items() if id(part) in paths}
    if not all(
        layer.startswith(tuple(f"{path}." for path in names)) for layer in adapted_layers(run.adapters)
    ):
        log.warning("The adapters are exported merged only, since diffusers has other layer names")
        return
    experts = {part.path: part for part in run.model.pipeline_parts() if part.expert}
    files: dict[str, dict[str, Any]] = {}
    for path, name in names.items():
        expert, prefix = (experts[path].expert, experts[path].name) if path in experts else ("", name)
        if adapters := adapters_within(run.adapters, path, run.cfg.lora.alpha):
            files.setdefault(expert, {}).update(diffusers_form(adapters, prefix))
    for expert, tensors in files.items():
        file = write_file(folder, STEM, expert, tensors, run.cfg, run.stored.info["progress"]["step"])
        advice = ". Load it with load_into_transformer_2=True" * (expert == "low")
        log.info(
            "The export has the adapters merged in. %s has them alone, for the base%s", file.name, advice
        )
