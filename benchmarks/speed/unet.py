"""The 3D UNet's forward and backward pass, beside diffusers' network with the same weights."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from cineloom import MODEL

from .timing import Row, best_times, speedup

SPEC = {"type": "UNet3D", "dim": 64, "dim_mult": [1, 2, 4], "num_res_blocks": 1, "head_dim": 64}
PARAMETERS = 36_808_324


def random_model(spec: dict[str, Any]) -> Any:
    """No branch is left at its zero start, where the backward pass would work on zeros."""
    torch.manual_seed(0)
    model = MODEL.build(spec)
    for parameter in model.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    return model


def twins(spec: dict[str, Any]) -> tuple[nn.Module, nn.Module]:
    """Our UNet and diffusers', with equal weights."""
    ours = random_model(spec)
    return ours.train(), copy.deepcopy(ours.to_diffusers()["unet"]).requires_grad_().train()


def one_pass(model: nn.Module, predict: Callable[[], Tensor]) -> Callable[[], None]:
    def run() -> None:
        model.zero_grad()
        predict().float().square().mean().backward()

    return run


def compare(ours: nn.Module, theirs: nn.Module, batch: int, frames: int, rounds: int) -> dict[str, float]:
    x, t = torch.randn(batch, 4, frames, 16, 16), torch.randint(1000, (batch,))
    y = torch.randn(batch, 77, 1024)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(x, t, y), theirs.eval()(x, t, y).sample, rtol=0, atol=1e-3)
    sides = {
        "ours": one_pass(ours.train(), lambda: ours(x, t, y)),
        "theirs": one_pass(theirs.train(), lambda: theirs(x, t, y).sample),
    }
    return best_times(sides, rounds)


def rows() -> Iterator[Row]:
    ours, theirs = twins(SPEC)
    assert {sum(p.numel() for p in model.parameters()) for model in (ours, theirs)} == {PARAMETERS}
    for work, shape, target in (("one 16-frame clip", (1, 16), 1.15), ("16 single frames", (16, 1), 1.3)):
        times = compare(ours, theirs, *shape, rounds=7)
        yield speedup(f"UNet passes, {work}", times["ours"], "diffusers", times["theirs"], target)
