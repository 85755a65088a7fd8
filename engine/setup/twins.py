"""Gives the twins that share a LoRA's base their own parts."""

import copy

from torch import nn

from ...utils.config import Config
from ...utils.interfaces.twins import Twin
from .initialise import supplied_state, supply
from .lora import trained_whole


def fill_twin(twin: nn.Module, model: nn.Module, lora: Config, is_trained: bool) -> None:
    """It starts as `model` does, which has just been given its adapters.

    New adapters change nothing, so a frozen twin has some only where the run continues those of another.
    """
    assert isinstance(twin, Twin)
    parts: dict[str, nn.Module] = {}
    for path, part in model.named_modules():
        if f"{path}." in trained_whole(model):
            parts[path] = copy.deepcopy(part)
        elif path.endswith((".lora_A", ".lora_B")):
            parts[path] = copy.deepcopy(part) if is_trained or lora.get("init_from") else nn.ModuleDict()
    twin.hold(parts)
    twin.requires_grad_(is_trained)
    state = supplied_state(model)
    supply(twin, {name: state[name] for name in twin.state_dict()})
