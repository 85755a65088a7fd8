"""LoRA updates of Wan 2.1 on a card: by the trainer, and by a plain loop of diffusers and peft."""

import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from cineloom.engine.loop.trainer import Trainer
from cineloom.engine.profiling.speed import peak_memory
from cineloom.utils.config import load_config

from . import wan_configs
from .card import Reading
from .footage import write_footage
from .inline import train_with
from .random_wan import random_state, write_encoders
from .transformer import count_flops

RECIPES = {"1.3B": "wan_lora", "14B": "wan_14b_lora"}
FPS = 16


class Sizes(NamedTuple):
    transformers: dict[str, dict[str, Any]]
    vae: dict[str, Any]
    umt5: dict[str, Any]
    frames: int
    resolution: tuple[int, int]
    text_length: int
    small_card_gb: float


REAL = Sizes(wan_configs.TRANSFORMERS, wan_configs.VAE, wan_configs.UMT5, 81, (832, 480), 512, 16)
_NARROW = wan_configs.TRANSFORMERS["1.3B"] | {"num_attention_heads": 1, "text_dim": 16, "freq_dim": 16}
#: As at full size, the larger model does not fit the small card unless it offloads.
TINY = Sizes(
    {
        "1.3B": _NARROW | {"num_layers": 1, "attention_head_dim": 24, "ffn_dim": 32},
        "14B": _NARROW | {"num_layers": 4, "attention_head_dim": 32, "ffn_dim": 16384},
    },
    wan_configs.VAE | {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1},
    wan_configs.UMT5 | {"vocab_size": 32, "d_model": 16, "d_ff": 16, "num_layers": 1, "num_heads": 1},
    frames=5,
    resolution=(32, 16),
    text_length=8,
    small_card_gb=0.0095,
)


def prepare(folder: Path, tiny: bool) -> str:
    """Write what the trainer's rows share: a clip, and the encoders."""
    sizes = TINY if tiny else REAL
    (folder / "clips").mkdir()
    clip = write_footage(folder / "clips/pan.mp4", sizes.resolution, sizes.frames / FPS, FPS)
    clip.with_suffix(".txt").write_text("a pan over a landscape")
    for name, architecture in sizes.transformers.items():
        (folder / name).mkdir()
        config = architecture | {"_class_name": "WanTransformer3DModel"}
        (folder / name / "config.json").write_text(json.dumps(config))
    write_encoders(folder / "encoders", sizes.vae, sizes.umt5)
    return f"{sum(path.stat().st_size for path in folder.rglob('*')) / 1e9:.3g} GB of encoders and a clip"


def trainer(model: str, on_small_card: bool, folder: Path, tiny: bool) -> Reading:
    """A whole run of the recipe, from an MP4 file to a checkpoint, with the settings that it plans.

    A clip that the first update encodes reaches the cache during the second, so the third is timed.
    """
    sizes, (free, total) = TINY if tiny else REAL, torch.cuda.mem_get_info()
    memory_gb = min(sizes.small_card_gb, free / 1e9) if on_small_card else free / 1e9
    if on_small_card:
        torch.cuda.set_per_process_memory_fraction(memory_gb * 1e9 / total)
    run_dir = Path(tempfile.mkdtemp(dir=folder))
    settings = {
        "run_dir": run_dir,
        "device": "cuda",
        "parallel.nproc": 1,
        "model": {"type": "RandomWan", "pretrained": folder / model},
        "auto_encoder.pretrained": folder / "encoders",
        "embedder.pretrained": folder / "encoders",
        "embedder.max_length": sizes.text_length,
        "data.path": folder / "clips",
        "data.cache": folder / "cache",
        "data.resolution": sizes.resolution,
        "data.frame_lens": [sizes.frames],
        "data.num_workers": 0,  # which would load the clip again before it is cached
        "train.memory_gb": memory_gb,
        "train.offload_encoders": True,  # or the estimate would count encoders that a warm cache never loads
        "train.steps": 3,
        "preview.every": 0,
        "log.report": False,
    }
    updates: list[tuple[dict[str, float], int, int]] = []

    def after_step(training: Trainer) -> None:
        updates.append(
            (training.metrics, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
        )
        torch.cuda.reset_peak_memory_stats()

    # Hashing 14 billion weights would take a tenth of the script's time, and nothing resumes this run.
    with mock.patch("cineloom.engine.setup.starting_weights.state_digest", return_value="random"):
        train_with(after_step, RECIPES[model], settings)
    (metrics, peak, reserved), log = updates[-1], (run_dir / "log.txt").read_text()
    planned = re.search(r"estimated peak is ([\d.]+) ([GM])B", log)
    assert planned, "the log has no estimate"
    of_run = max(torch.cuda.max_memory_allocated(), *(size for _, size, _ in updates))
    others = {"reserved": reserved, "whole run": of_run, "host": peak_memory(torch.device("cpu"))}
    savings = " ".join(re.findall(r"Saving memory with (.*?)\. ", log)).replace("train.", "")
    return Reading(
        metrics["step_s"],
        metrics["tflop_per_s"] * metrics["step_s"] * 1e12,
        peak,
        estimate=float(planned[1]) * {"G": 1e9, "M": 1e6}[planned[2]],
        notes=", ".join(f"{name} {size / 1e9:.3g} GB" for name, size in others.items()) + f"; {savings}",
    )


def plain_loop(model: str, folder: Path, tiny: bool) -> Reading:
    """The recipe's adapters on a bf16 base, with diffusers' checkpointing. The second update is timed.

    Its latents and text already lie on the card, and it has no encoders.
    """
    from accelerate import init_empty_weights
    from diffusers import WanTransformer3DModel
    from peft import LoraConfig

    sizes, recipe = TINY if tiny else REAL, load_config(RECIPES[model])
    with init_empty_weights():
        network = WanTransformer3DModel(**sizes.transformers[model])
    state = random_state(network)
    for name, value in state.items():
        is_wide = not set(network._keep_in_fp32_modules).isdisjoint(name.split("."))
        state[name] = value.to("cuda", torch.float32 if is_wide else torch.bfloat16)
    network.load_state_dict(state, assign=True)
    network.cuda().requires_grad_(False).enable_gradient_checkpointing()
    layers = ["to_q", "to_k", "to_v", "to_out.0"]
    network.add_adapter(LoraConfig(r=recipe.lora.rank, lora_alpha=recipe.lora.alpha, target_modules=layers))
    adapters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in adapters:
        parameter.data = parameter.data.float()
    optimizer = torch.optim.AdamW(adapters, recipe.optimizer.lr)

    width, height = sizes.resolution
    with torch.device("cuda"):
        latents = torch.randn(1, network.config.in_channels, sizes.frames // 4 + 1, height // 8, width // 8)
        text = torch.randn(1, sizes.text_length, network.config.text_dim)
    losses: list[torch.Tensor] = []

    def forward() -> None:
        noise, sigma = torch.randn_like(latents), torch.rand(1, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            velocity = network(latents.lerp(noise, sigma), 1000 * sigma, text).sample
        losses.append(F.mse_loss(velocity.float(), noise - latents))

    def finish() -> None:
        losses[-1].backward()
        norm = torch.nn.utils.clip_grad_norm_(adapters, recipe.train.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        assert norm.isfinite(), "the gradient is not finite"  # which also waits for the card

    flops = count_flops(forward)
    finish()
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    forward()
    finish()
    return Reading(time.perf_counter() - started, flops, torch.cuda.max_memory_allocated())
