"""`train.feed_forward_chunks`: a block's widest activations exist for only some of the tokens at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...utils.interfaces.components import Model
from ...utils.interfaces.twins import as_called_now
from .frozen import stored_weight
from .offload import host_layers, using


def chunkable(network: Model) -> list[nn.Module]:
    """Its feed-forward layers without dropout, which would draw otherwise in chunks and change the run."""
    return [
        layer
        for layer in network.tokenwise_layers()
        if not any(isinstance(part, nn.Dropout) and part.p for part in layer.modules())
    ]


def chunk_feed_forwards(network: Model, chunks: int) -> None:
    for layer in chunkable(network) if chunks > 1 else ():
        layer.forward = partial(_in_chunks, layer.forward, host_layers(layer), chunks)


def _in_chunks(
    forward: Callable[[Tensor], Tensor], fetched: list[nn.Module], chunks: int, x: Tensor
) -> Tensor:
    """A chunk is recomputed after its block has given up the `fetched` weights, so those are inputs too."""

    @as_called_now
    def run(tokens: Tensor, *weights: Tensor) -> Tensor:
        with using(fetched, weights):
            return forward(tokens)

    recomputed = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    call, weights = recomputed if torch.is_grad_enabled() else run, [*map(stored_weight, fetched)]
    outputs = [call(tokens, *weights) for tokens in x.flatten(0, -2).chunk(chunks)]
    return torch.cat(outputs).unflatten(0, x.shape[:-1])  # type: ignore[no-any-return]
