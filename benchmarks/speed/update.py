"""A whole update from MP4 files, beside a plain diffusers loop that decodes and encodes at every step."""

import copy
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from .decode import FPS, FRAMES, with_decord
from .inline import train_with
from .jobs import cineloom, write_clips
from .timing import Row, skipped, speedup
from .transformer import count_flops
from .unet import SPEC

SIZE, SOURCE, SECONDS, ROUNDS = (128, 128), (256, 256), 3, 6
AUTO_ENCODER = {"type": "AutoencoderKL", "block_out_channels": [64, 96, 96, 96], "layers_per_block": 1}


class PlainLoop:
    """The usual script, with the same networks, optimizer and EMA."""

    def __init__(self, training: Any) -> None:
        from diffusers import DDPMScheduler
        from diffusers.training_utils import EMAModel

        task = training.task
        self.unet = copy.deepcopy(task.model.to_diffusers()["unet"]).requires_grad_().train()
        self.vae, self.embedder = task.auto_encoder.network, task.encoders.embedder.encoder
        self.scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
        self.optimizer = torch.optim.AdamW(self.unet.parameters(), 1e-4, weight_decay=0, fused=True)
        self.ema = EMAModel(self.unet.parameters(), foreach=True)
        self.files = sorted(Path(training.cfg.data.path).glob("*.mp4"))

        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            latents = self.vae.encode(torch.zeros(FRAMES, 3, *SIZE)).latent_dist.mode()
        inputs = latents.transpose(0, 1)[None], torch.ones(1), self.embedder([""]).tokens
        self.encoding_share = counter.get_total_flops() / count_flops(self.unet, *inputs)

    def update(self) -> None:
        path, start = random.choice(self.files), random.randrange(SECONDS * FPS - FRAMES) / FPS
        pixels = torch.from_numpy(with_decord(path, start, SIZE, SIZE)).permute(0, 3, 1, 2) / 127.5 - 1
        with torch.no_grad():
            latents = self.vae.encode(pixels).latent_dist.sample() * self.vae.config.scaling_factor
            text = self.embedder([path.with_suffix(".txt").read_text()]).tokens
        latents = latents.transpose(0, 1)[None]
        noise, t = torch.randn_like(latents), torch.randint(1000, (1,))
        prediction = self.unet(self.scheduler.add_noise(latents, noise, t), t, text).sample
        F.mse_loss(prediction, self.scheduler.get_velocity(latents, noise, t)).backward()
        torch.nn.utils.clip_grad_norm_(self.unet.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.ema.step(self.unet.parameters())


def rows() -> Iterator[Row]:
    work = "A whole update from MP4 files"
    try:
        import decord  # noqa: F401
    except ImportError as error:
        yield skipped(work, "diffusers with decord", error)
        return
    turns: list[tuple[float, float]] = []
    state: dict[str, Any] = {}

    def take_turns(training: Any) -> None:
        ours = time.process_time() - state.get("started", 0.0)
        plain = state["plain"] = state.get("plain") or PlainLoop(training)
        started = time.process_time()
        plain.update()
        turns.append((ours, time.process_time() - started))
        state["started"] = time.process_time()

    with tempfile.TemporaryDirectory() as scratch:
        data = {
            "path": str(write_clips(Path(scratch, "clips"), 2, SOURCE, SECONDS)),
            "resolution": list(SIZE),
        }
        recipe = {
            "run_dir": str(Path(scratch, "run")),
            "data": data | {"frame_lens": [FRAMES], "sample_fps": [FPS], "num_workers": 0, "cache": "auto"},
            "auto_encoder": AUTO_ENCODER,
            "embedder": {"type": "HashEmbedder", "dim": 1024, "max_words": 76},
            "model": SPEC,
            "diffusion": {"type": "GaussianDiffusion"},
            "ema": {"decay": 0.9999},
            "train": {"steps": 1 + ROUNDS, "clip_norm": 1},
        }
        cineloom("cache", recipe)
        train_with(take_turns, recipe, {})
    ours, plain = map(min, zip(*turns[1:], strict=True))
    work += f" (autoencoder at {state['plain'].encoding_share:.0%} of the UNet's work)"
    yield speedup(work, ours, "diffusers with decord", plain, 1.5)
