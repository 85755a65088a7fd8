"""Tells a network's hidden matrices from its other parameters, by its structure alone."""

from collections.abc import Sequence

from torch import nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
TABLES = (nn.Embedding, nn.EmbeddingBag)
LAYERS = (nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, *CONVOLUTIONS)


def find_hidden_matrices(network: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Parameter]:
    """The weights of the linear layers and convolutions between its input and its output layers.

    Those are the layers in `blocks`, and in the other blocks that it keeps in a `ModuleList`. If it has
    neither, any layer may be one. A weight that is tied to another kind of layer is none.
    """
    layers = [part for part in network.modules() if _is_layer(part) or isinstance(part, TABLES)]
    listed = (entry for part in network.modules() if isinstance(part, nn.ModuleList) for entry in part)
    stacked = [
        *blocks,
        *(entry for entry in listed if entry is not None and any(True for _ in entry.children())),
    ]
    trunk = {part for block in stacked for part in block.modules()}
    if trunk.isdisjoint(layers):
        trunk = set(layers)

    convolutions: list[nn.Module] = [layer for layer in layers if isinstance(layer, CONVOLUTIONS)]
    ends = convolutions[:1]  # it reads the pixels, even from within a UNet's first block
    if not blocks or trunk.issuperset(layers):  # nothing says where the network ends but its order
        ends += layers[:1] + layers[-1:] + convolutions[-1:]
    # A grouped kernel is many small matrices, whose rows see different inputs.
    hidden = {layer for layer in trunk if _is_layer(layer) and vars(layer).get("groups", 1) == 1} - {*ends}
    others = {p for part in network.modules() if part not in hidden for p in part.parameters(recurse=False)}
    weights = (
        parameter
        for layer in layers
        for name, parameter in layer.named_parameters(recurse=False)
        if "weight" in name and parameter.ndim > 1 and parameter not in others
    )
    return list(dict.fromkeys(weights))


def _is_layer(module: nn.Module) -> bool:
    """Some libraries write their own, as transformers does for GPT-2's `Conv1D`."""
    name = type(module).__name__.lower()
    return isinstance(module, LAYERS) or (
        "weight" in module._parameters and ("linear" in name or "conv" in name)
    )
