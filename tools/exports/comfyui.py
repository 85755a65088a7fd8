"""The adapters alone, as ComfyUI's LoRA loaders read them. Neither the base nor an encoder is opened."""

from pathlib import Path

import torch

from ...engine.adapters.writing import write_named
from ...engine.setup.lora import DOWN, UP
from ...utils.config.specs import build
from ...utils.deferred import loaded
from ...utils.errors import UserError
from ...utils.interfaces.base import declared
from ...utils.interfaces.components import Model
from ...utils.registry import MODEL
from ..opened import Configured


def write(run: Configured, folder: Path) -> None:
    stored, cfg = run.stored, run.cfg
    if not stored.info.get("lora_base"):
        raise UserError(f"--format comfyui: writes LoRA adapters, and {stored.folder} holds a whole model")
    if not (cfg.model and declared(MODEL.target(cfg.model), Model, "original_names")):
        name = (cfg.model or cfg.task).type
        raise UserError(f"--format comfyui: ComfyUI's layer names for {name} are not known")
    with torch.device("meta"):
        model = build("model", cfg.model, network_config=stored.info.get("network_config"))
    trained = stored.trained_weights(run.weights)
    adapters = {name: loaded(tensor) for name, tensor in trained.items() if name.endswith((DOWN, UP))}
    stem = Path(cfg.run_dir).name.lstrip(".") or "adapter"
    write_named(folder, stem, model, adapters, cfg, stored.info["progress"]["step"])
