"""Gives the twins that share a LoRA's base their own parts."""

import copy

import torch
from torch import Tensor, nn

from ...utils.config import Config
from ...utils.interfaces.twins import Twin
from .initialise import supplied_state, supply
from .lora import ADAPTER, trained_whole


class _NoChange(nn.Module):
    """Stands for an adapter's matrix, so that its layer draws the dropout mask that the model's does."""

    weight = torch.empty(0, device="cpu")  # peft asks for its type

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(())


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
            if is_trained or lora.get("init_from"):
                parts[path] = copy.deepcopy(part)
            else:
                parts[path] = nn.ModuleDict({ADAPTER: _NoChange()} if lora.dropout else {})
    twin.hold(parts)
    twin.requires_grad_(is_trained)
    state = supplied_state(model)
    supply(twin, {name: state[name] for name in twin.state_dict()})
