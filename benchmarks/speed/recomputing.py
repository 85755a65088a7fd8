"""What each kind of activation checkpointing costs in time, and saves in memory."""

import copy
from collections.abc import Iterator

import torch

from cineloom.engine.distributed.blocks import wrap_blocks
from cineloom.engine.profiling.trials import added_memory

from . import transformer, unet
from .timing import Row, best_times, duration

MODES = ("none", "selective", "full")
MODELS = {"UNet": unet.SPEC, "Transformer": transformer.SPEC | {"dim": 512, "depth": 8, "num_heads": 8}}


def rows() -> Iterator[Row]:
    inputs = torch.randn(transformer.LATENTS), torch.tensor([500]), torch.randn(1, 77, 1024)
    for name, spec in MODELS.items():
        original, sides, memory = unet.random_model(spec), {}, {}
        for mode in MODES:
            model = copy.deepcopy(original)
            wrap_blocks(model, mode)
            # The gradients stay allocated, so that the memory is that of the activations alone.
            sides[mode] = lambda model=model: model(*inputs).square().mean().backward()
        times = best_times(sides, rounds=3)
        for mode in MODES:
            memory[mode] = added_memory(sides[mode], torch.device("cpu")) / 1e6
        for mode in MODES[1:]:
            time, held = times[mode] / times["none"] - 1, memory[mode] / memory["none"] - 1
            yield Row(
                f"{name}, `{mode}` checkpointing",
                f"{duration(times[mode])}, {memory[mode]:.0f} MB",
                f"`none`, {duration(times['none'])}, {memory['none']:.0f} MB",
                f"{time:+.0%} time, {held:+.0%} memory",
            )
