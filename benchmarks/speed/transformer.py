"""How near the video transformer's passes come to this machine's rate for plain matrix products."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from cineloom.engine.data.loader import MicroBatch
from cineloom.engine.profiling.flops import FlopTally
from cineloom.utils.interfaces.data import Bucket

from .timing import Row, best_times
from .unet import one_pass, random_model

SPEC = {"type": "VideoDiT", "dim": 768, "depth": 2, "num_heads": 12}
LATENTS = (1, 4, 16, 16, 16)  # 1,024 tokens
PRODUCT_SIDES = (1024, 3072)  # the peer is the fastest of these square products
TARGET = 0.75


def count_flops(model: nn.Module, *inputs: torch.Tensor) -> int:
    """Of a forward and a backward pass. Attention counts without what its kernel recomputes."""
    tally = FlopTally()
    with tally.of(MicroBatch(0, Bucket(1, 1, 1, 1), [], inputs, [], 0)):
        model(*inputs)
    return tally.take()


def _products(count: int, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    for _ in range(count):
        torch.mm(a, b, out=out)


def rows() -> Iterator[Row]:
    model = random_model(SPEC)
    inputs = torch.randn(LATENTS), torch.tensor([500]), torch.randn(1, 77, 1024)
    sides = {"ours": one_pass(model, lambda: model(*inputs))}
    flops = count_flops(model, *inputs)
    # Each side does about as much work in a turn. A shorter turn would find a quieter moment.
    repeats = {side: round(flops / (2 * side**3)) for side in PRODUCT_SIDES}
    sides |= {
        str(side): partial(_products, count, *torch.randn(3, side, side)) for side, count in repeats.items()
    }
    times = best_times(sides, rounds=7)
    ours = flops / times["ours"] / 1e9
    peak = max(count * 2 * side**3 / times[str(side)] for side, count in repeats.items()) / 1e9
    yield Row(
        "Transformer passes, width 768, 1,024 tokens",
        f"{ours:.1f} GFLOP/s",
        f"`torch.mm`, {peak:.1f} GFLOP/s",
        f"{ours / peak:.0%}",
        f"{TARGET:.0%}",
        ours / peak >= TARGET,
    )
