"""Streams a network's weights to where they stay."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from ...utils.interfaces.components import Model
from ..distributed.blocks import repeated_blocks
from ..memory.offload import on_host
from .initialise import materialise


def arriving(network: Model, seed: int, aliases: Mapping[str, str]) -> Iterator[nn.Module]:
    """Each block as it gets its weights on the CPU, and then the network with the rest."""
    names = {part: name for name, part in network.named_modules()}
    for part in dict.fromkeys((*repeated_blocks(network), network)):
        materialise(part, names[part], seed, aliases)
        yield part


def place(network: Model, device: torch.device, seed: int, aliases: Mapping[str, str]) -> None:
    """Load it onto `device`, apart from its offloaded weights. The host holds one block at a time."""
    staying = on_host(network)
    hidden = {
        (layer, key): parameter
        for layer in network.modules()
        for key, parameter in layer._parameters.items()
        if parameter in staying
    }
    for layer, key in hidden:
        layer._parameters[key] = None
    for part in arriving(network, seed, aliases):
        part.to(device)
    for (layer, key), parameter in hidden.items():
        layer._parameters[key] = parameter
