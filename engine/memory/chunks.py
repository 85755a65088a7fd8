"""`train.feed_forward_chunks`: a block's widest activations exist for only some of the tokens at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...utils.interfaces.components import Model


def chunkable(network: Model) -> list[nn.Module]:
    """Its feed-forward layers without dropout, which would draw otherwise in chunks and change the run."""
    return [
        layer
        for layer in network.tokenwise_layers()
        if not any(isinstance(part, nn.Dropout) and part.p for part in layer.modules())
    ]


def chunk_feed_forwards(network: Model, chunks: int) -> None:
    for layer in chunkable(network) if chunks > 1 else ():
        layer.forward = partial(_in_chunks, layer.forward, chunks)


def _in_chunks(forward: Callable[[Tensor], Tensor], chunks: int, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
    outputs = [forward(tokens) for tokens in x.flatten(0, -2).chunk(chunks)]
    return torch.cat(outputs).unflatten(0, x.shape[:-1])  # type: ignore[no-any-return]
