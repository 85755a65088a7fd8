"""Gives a model that was built on the meta device its initial weights, a part at a time."""

from collections.abc import Mapping

import torch
from torch import nn

from ...utils.seeding import derive_seed


def materialise(module: nn.Module, name: str, seed: int, aliases: Mapping[str, str] | None = None) -> None:
    """Allocate and initialise, on the CPU, whatever in `module` is still on the meta device.

    Each sub-module is seeded from its own name, or from its alias, so the weights do not depend on the
    order of the calls, the strategy or the device.
    """
    for path, part in module.named_modules(prefix=name):
        if allocate(part):
            torch.default_generator.manual_seed(derive_seed(seed, "weights", (aliases or {}).get(path, path)))
            part.reset_parameters()


def allocate(part: nn.Module) -> bool:
    """Give memory to its own tensors that have none, in place: `to_empty` would untie and wipe others."""
    empty = [t for t in (*part.parameters(recurse=False), *part.buffers(recurse=False)) if t.is_meta]
    for tensor in empty:
        real = torch.empty_like(tensor, device="cpu")
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(real, tensor.requires_grad) if is_parameter else real)
    return bool(empty)
