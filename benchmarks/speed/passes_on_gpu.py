"""A forward and a backward pass of the large recipes' own models on a card, in bf16."""

import time
from pathlib import Path

import torch

from cineloom.engine.distributed.blocks import wrap_blocks
from cineloom.engine.precision import autocast
from cineloom.utils.config import load_config

from .card import Reading
from .timing import best_times
from .transformer import count_flops
from .unet import random_model

TINY = {
    "t2v_1.4b": {"dim": 32, "dim_mult": [1], "attn_scales": [], "num_res_blocks": 1, "head_dim": 16},
    "t2v_dit_1b": {"dim": 24, "depth": 1, "num_heads": 2, "context_dim": 24, "text_depth": 1},
}


def _inputs(recipe: str, tiny: bool) -> tuple[torch.Tensor, ...]:
    """One clip of 16 frames: the latents of 448x256 for the UNet, and 256x256 pixels for the transformer."""
    t = torch.tensor([500])
    if recipe == "t2v_1.4b":
        return torch.randn(1, 4, *((2, 4, 4) if tiny else (16, 32, 56))), t, torch.randn(1, 77, 1024)
    return torch.randn(1, 3, *((2, 32, 32) if tiny else (16, 256, 256))), t, torch.randint(50257, (1, 256, 1))


def passes(
    recipe: str,
    folder: Path,
    tiny: bool,
    recomputing: str = "none",
    compile: bool = False,
    peer: bool = False,
) -> Reading:
    """The peer is diffusers' network, with the same tensors."""
    torch.backends.cudnn.benchmark = True
    device, widths = (
        torch.device("cuda"),
        {"in_dim": 3, "vocab_size": 50257} if recipe == "t2v_dit_1b" else {},
    )
    with device:
        model = random_model(load_config(recipe).model | widths | (TINY[recipe] if tiny else {}))
        inputs = _inputs(recipe, tiny)
    with autocast("bf16", device):
        flops = count_flops(model, *inputs)
    if peer:
        model = model.to_diffusers()["unet"].train().requires_grad_()
    else:
        wrap_blocks(model, recomputing, compile)

    def run() -> None:
        model.zero_grad()
        with autocast("bf16", device):
            out = model(*inputs)
        (out.sample if peer else out).float().square().mean().backward()
        torch.cuda.synchronize()

    run()  # compiles, and lets cuDNN choose
    torch.cuda.reset_peak_memory_stats()
    seconds = best_times({"passes": run}, rounds=1 if tiny else 5, clock=time.perf_counter)["passes"]
    return Reading(seconds, flops, torch.cuda.max_memory_allocated())
