"""A model's repeated blocks: recomputing and compiling them. No tensor changes its name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ...utils.interfaces.components import Model
from ...utils.interfaces.twins import as_called_now
from ..profiling.flops import counting_apart

aten = torch.ops.aten

VARIANTS = 4  # of one block in one bucket, such as with and without a gradient for its input
WIDE = 2  # a layer whose output is over this many times as wide as its input


def repeated_blocks(model: Model) -> list[nn.Module]:
    return list(dict.fromkeys(model.repeated_blocks()))


def wrap_blocks(
    model: Model, recompute: str, compiled: bool = False, buckets: int = 1, fixed_shapes: bool = True
) -> None:
    """Apply `train.activation_checkpointing` and `train.compile`, for batches of so many buckets."""
    blocks = repeated_blocks(model)
    for block in blocks:
        forward = plain = block.forward
        if recompute != "none":
            forward = _recomputed(forward, selective=recompute == "selective")
        if compiled:
            forward = counting_apart(
                plain, _compiled(forward, fixed_shapes, VARIANTS * len(blocks) * buckets)
            )
        if forward is not plain:
            block.forward = forward


def is_kept(op: Any, arguments: Sequence[Any]) -> bool:
    """Whether selective checkpointing keeps this operator's result: those that cost most for their size.

    They are attention, convolutions and linear layers, but for the wide one that opens a feed-forward.
    """
    if op in (aten.mm.default, aten.addmm.default):
        inner, outer = arguments[-1].shape
        return bool(outer <= WIDE * inner)
    return op is aten.convolution.default or str(op).startswith("aten._scaled_dot_product")


def _policy(context: Any, op: Any, *arguments: Any, **options: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_kept(op, arguments) else CheckpointPolicy.PREFER_RECOMPUTE


def _recomputed(forward: Callable[..., Any], selective: bool) -> Callable[..., Any]:
    options: Any = {"context_fn": partial(create_selective_checkpoint_contexts, _policy)} if selective else {}

    def recomputed(*arguments: Any, **named: Any) -> Any:
        return checkpoint(as_called_now(forward), *arguments, use_reentrant=False, **options, **named)

    return recomputed


def _compiled(forward: Callable[..., Any], fixed_shapes: bool, graphs: int) -> Callable[..., Any]:
    """Blocks of one class and size share their graphs, so a transformer compiles once for each bucket."""
    # Left to choose, torch would turn dynamic at the second shape, and a resumed run would use other kernels.
    # With `fallback_random`, dropout draws what it draws uncompiled.
    compiled = torch.compile(forward, dynamic=not fixed_shapes, options={"fallback_random": True})
    # Past the limits torch stops compiling. DDP needs no cuts in graphs as small as a block.
    settings = {"recompile_limit": graphs, "accumulated_recompile_limit": graphs, "optimize_ddp": False}

    def run(*arguments: Any, **named: Any) -> Any:
        with torch._dynamo.config.patch(settings):
            return compiled(*arguments, **named)

    return run
