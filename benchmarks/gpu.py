"""Everything that needs a GPU, in one command: the GPU tests, then the full-size models on random weights.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --rehearse    # checks this script on the CPU, with tiny models

It is planned for one GPU with 80 GB. It ends within 8 minutes: a row is skipped if it has no time left, no
memory, or lacks a package, and the table says so.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from speed.timing import best_times
from speed.transformer import count_flops
from speed.unet import random_model

from cineloom.engine.distributed.blocks import wrap_blocks
from cineloom.engine.precision import autocast
from cineloom.engine.profiling.speed import peak_memory
from cineloom.utils.config import load_config

ROOT = Path(__file__).resolve().parents[1]
BUDGET = 470  # seconds
TINY = {
    "t2v_1.4b": {"dim": 32, "dim_mult": [1, 2], "num_res_blocks": 1, "head_dim": 16},
    "t2v_dit_1b": {"dim": 24, "depth": 2, "num_heads": 2, "context_dim": 24, "text_depth": 1},
}


def inputs_for(recipe: str, tiny: bool) -> tuple[torch.Tensor, ...]:
    """One clip of 16 frames: the latents of 448x256 for the UNet, and 256x256 pixels for the transformer."""
    t = torch.tensor([500])
    if recipe == "t2v_1.4b":
        return torch.randn(1, 4, *((2, 4, 4) if tiny else (16, 32, 56))), t, torch.randn(1, 77, 1024)
    return torch.randn(1, 3, *((2, 32, 32) if tiny else (16, 256, 256))), t, torch.randint(50257, (1, 256, 1))


def measure(recipe: str, overrides: dict[str, Any], peer: bool, tiny: bool) -> str:
    """The forward and backward pass in bf16. The peer is diffusers' network, with the same tensors."""
    device, cfg = torch.device("cpu" if tiny else "cuda"), load_config(recipe, overrides)
    widths = {"in_dim": 3, "vocab_size": 50257} if recipe == "t2v_dit_1b" else {}
    with device:
        model = random_model(cfg.model | widths | (TINY[recipe] if tiny else {}))
        inputs = inputs_for(recipe, tiny)
    with autocast("bf16", device):
        flops = count_flops(model, *inputs)
    if peer:
        model = model.to_diffusers()["unet"].train().requires_grad_()
    else:
        wrap_blocks(model, cfg.train.activation_checkpointing, cfg.train.compile)

    def passes() -> None:
        model.zero_grad()
        with autocast("bf16", device):
            out = model(*inputs)
        (out.sample if peer else out).float().square().mean().backward()
        torch.get_device_module(device).synchronize()

    passes()  # compiles, and lets cuDNN choose
    if not tiny:
        torch.cuda.reset_peak_memory_stats()
    seconds = best_times({"passes": passes}, rounds=5, clock=time.perf_counter)["passes"]
    return f"{seconds:.3f} s, {flops / seconds / 1e12:.3g} TFLOP/s, {peak_memory(device) / 1e9:.1f} GB"


def _row(
    recipe: str, recomputing: str = "none", compile: bool = False, peer: bool = False
) -> Callable[[bool], str]:
    return partial(
        measure, recipe, {"train.activation_checkpointing": recomputing, "train.compile": compile}, peer
    )


#: Each row's work, and the packages that it needs. The slowest to start comes last.
ROWS = {
    "1.4B UNet": (_row("t2v_1.4b"), []),
    "1.4B UNet in diffusers": (_row("t2v_1.4b", peer=True), ["diffusers"]),
    "1.4B UNet, selective checkpointing": (_row("t2v_1.4b", "selective"), []),
    "1.4B UNet, full checkpointing": (_row("t2v_1.4b", "full"), []),
    "1B transformer": (_row("t2v_dit_1b"), []),
    "1B transformer, compiled": (_row("t2v_dit_1b", compile=True), ["triton"]),
}


def in_process(command: list[str], packages: list[str], deadline: float) -> tuple[bool, str]:
    """Whether nothing failed, and the last line. A process can be stopped, and frees all its memory."""
    if lacking := [name for name in packages if importlib.util.find_spec(name) is None]:
        return True, f"skipped: {lacking[0]} is not installed"
    if (limit := deadline - time.monotonic()) <= 0:
        return True, "skipped: no time is left"
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *command], cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            return False, f"**stopped** after {limit:.0f} s"
        finally:
            with suppress(ProcessLookupError):  # or ranks that hang would stay on the device
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode == 0:
        return True, out.strip().splitlines()[-1]
    if "OutOfMemoryError" in err:
        return True, "skipped: out of memory"
    print(out, err, sep="\n", file=sys.stderr)
    return False, "**failed**"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--row", choices=list(ROWS), help="measure this row alone")
    options, started = parser.parse_args(), time.monotonic()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("there is no CUDA device; --rehearse checks the script on the CPU")
    if options.row:
        torch.backends.cudnn.benchmark = True
        print(ROWS[options.row][0](options.rehearse))
        return 0

    machine = "A rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    print(f"{machine}, torch {torch.__version__}\n\n| Row | Result |\n|---|---|")
    tests = ["-m", "pytest", "-q", "tests/gpu"], ["pytest", "hypothesis"], started + BUDGET / 2
    work = {"GPU tests": tests} | {
        name: ([__file__, "--row", name, *["--rehearse"] * options.rehearse], packages, started + BUDGET)
        for name, (_, packages) in ROWS.items()
    }
    sound = True
    for name, arguments in work.items():
        passed, text = in_process(*arguments)
        print(f"| {name} | {text} |", flush=True)
        sound &= passed
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
