"""A Wan LoRA's update from a warm cache, beside a plain diffusers and peft loop that encodes every step.

What a cache can gain is set by the encoders' share of the work. So the model is scaled down to the share
that they have in Wan 2.1 1.3B at 81 frames of 832x480, and keeps its widths as large as the time allows:
a narrow autoencoder is slow for its operations, which would flatter the cache.
"""

import random
import string
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from .decode import FPS, covering, with_decord
from .inline import train_with
from .jobs import cineloom, write_clips
from .timing import Row, skipped, speedup

RANK, TARGETS, SHIFT = 32, ["to_q", "to_k", "to_v", "to_out.0"], 3  # as in wan_lora
SOURCE, SECONDS, ROUNDS = (192, 192), 3, 4
TARGET = 2


class Sizes(NamedTuple):
    frames: int
    size: tuple[int, int]
    heads: int  # of 128 channels each
    ffn_dim: int
    depth: int
    auto_encoder_dim: int = 96
    text_dim: int = 4096
    text_length: int = 512


REAL = {
    "Wan 1.3B at 81x832x480": Sizes(81, (832, 480), 12, 8960, 30),
    "Wan 1.3B at 33x832x480": Sizes(33, (832, 480), 12, 8960, 30),  # as in wan_lora
    "Wan 14B at 81x832x480": Sizes(81, (832, 480), 40, 13824, 40),
}
SMALL = Sizes(9, (128, 128), 8, 5972, 24, auto_encoder_dim=32, text_dim=448, text_length=32)
PIECES = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_letters, *string.digits]


def networks(sizes: Sizes) -> dict[str, Any]:
    """With random weights, by their names in a pipeline."""
    from diffusers import AutoencoderKLWan, WanTransformer3DModel
    from transformers import UMT5Config, UMT5EncoderModel

    width = sizes.text_dim
    text = UMT5Config(
        vocab_size=len(PIECES), d_model=width, d_ff=5 * width // 2, num_heads=width // 64, num_layers=24
    )
    transformer = WanTransformer3DModel(
        num_attention_heads=sizes.heads, ffn_dim=sizes.ffn_dim, num_layers=sizes.depth, text_dim=width
    )
    vae = AutoencoderKLWan(base_dim=sizes.auto_encoder_dim)
    return {"transformer": transformer, "vae": vae, "text_encoder": UMT5EncoderModel(text)}


def adapted(transformer: Any) -> list[nn.Parameter]:
    """Freeze it, add adapters and recompute each block. Returns the adapters' weights."""
    from peft import LoraConfig

    transformer.requires_grad_(False).train().enable_gradient_checkpointing()
    transformer.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=TARGETS))
    return [parameter for parameter in transformer.parameters() if parameter.requires_grad]


def encoders_share(sizes: Sizes) -> float:
    """Of the operations of a plain update, recomputation included, as counted on the meta device."""
    with torch.device("meta"):
        transformer, vae, text_encoder = networks(sizes).values()
        adapted(transformer)
        with torch.no_grad(), FlopCounterMode(display=False) as encoding:
            latents = vae.encode(torch.empty(1, 3, sizes.frames, *sizes.size[::-1])).latent_dist.mode()
            ids, bias = torch.ones(1, sizes.text_length).long(), torch.empty(1, 1, *[sizes.text_length] * 2)
            text = text_encoder(ids, bias).last_hidden_state
        with FlopCounterMode(display=False) as training:
            transformer(latents, torch.ones(1), text).sample.sum().backward()
    return encoding.get_total_flops() / (encoding.get_total_flops() + training.get_total_flops())


def write_pipeline(folder: Path) -> Path:
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline
    from transformers import T5Tokenizer

    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in PIECES], extra_ids=0)
    scheduler = FlowMatchEulerDiscreteScheduler(shift=SHIFT)
    WanPipeline(tokenizer=tokenizer, scheduler=scheduler, **networks(SMALL)).save_pretrained(folder)
    return folder


class PlainLoop:
    """The usual script, on the same files. It reads its clips in the training process, as we do here."""

    def __init__(self, pipeline: Path, clips: Path) -> None:
        from diffusers import WanPipeline

        self.pipeline, self.files = WanPipeline.from_pretrained(pipeline), sorted(clips.glob("*.mp4"))
        self.adapters = adapted(self.pipeline.transformer)
        self.optimizer = torch.optim.AdamW(self.adapters, 1e-4, weight_decay=0.01, fused=True)

    @torch.no_grad()
    def encode(self) -> tuple[Tensor, Tensor]:
        path, start = random.choice(self.files), random.randrange(SECONDS * FPS - SMALL.frames) / FPS
        frames = with_decord(path, start, SMALL.size, covering(SOURCE, SMALL.size), SMALL.frames)
        pixels, vae = torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1, self.pipeline.vae
        mean, std = (torch.tensor(vae.config[f"latents_{key}"]).view(-1, 1, 1, 1) for key in ("mean", "std"))
        text, _ = self.pipeline.encode_prompt(
            path.with_suffix(".txt").read_text(),
            do_classifier_free_guidance=False,
            max_sequence_length=SMALL.text_length,
        )
        return (vae.encode(pixels).latent_dist.sample() - mean) / std, text

    def learn(self, latents: Tensor, text: Tensor) -> None:
        noise, level = torch.randn_like(latents), torch.randn(1).sigmoid()
        level = SHIFT * level / (1 + (SHIFT - 1) * level)
        prediction = self.pipeline.transformer(latents.lerp(noise, level), 1000 * level, text).sample
        F.mse_loss(prediction, noise - latents).backward()
        torch.nn.utils.clip_grad_norm_(self.adapters, 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _take_turns(recipe: dict[str, Any], plain: PlainLoop) -> list[tuple[float, float, float]]:
    """For each round, the CPU seconds of our update, of the plain one, and of the latter's encoding."""
    turns, started = [], time.process_time()

    def after_step(training: Any) -> None:
        nonlocal started
        ours = time.process_time()
        batch = plain.encode()
        encoded = time.process_time()
        plain.learn(*batch)
        turns.append((ours - started, time.process_time() - ours, encoded - ours))

        trained = [parameter for parameter in training.task.model.parameters() if parameter.requires_grad]
        assert sorted(p.shape for p in trained) == sorted(p.shape for p in plain.adapters), "other adapters"
        encoders = training.task.encoders
        assert not (encoders.auto_encoder.is_loaded or encoders.embedder.is_loaded), "the cache is not warm"
        started = time.process_time()

    train_with(after_step, "wan_lora", recipe)
    return turns[1:]


def rows() -> Iterator[Row]:
    work, peer = "A Wan LoRA's update from MP4 files", "diffusers and peft"
    try:
        import decord  # noqa: F401
    except ImportError as error:
        yield skipped(work, peer, error)
        return
    with tempfile.TemporaryDirectory() as scratch:
        pipeline = write_pipeline(Path(scratch, "wan"))
        clips = write_clips(Path(scratch, "clips"), 2, SOURCE, SECONDS)
        recipe = {
            "run_dir": str(Path(scratch, "run")),
            "model.pretrained": str(pipeline),
            "embedder.max_length": SMALL.text_length,
            "embedder.dtype": "fp32",
            "data.path": str(clips),
            "data.resolution": list(SMALL.size),
            "data.frame_lens": [SMALL.frames],
            "data.sample_fps": [FPS],
            "data.num_workers": 0,
            "train.precision": "fp32",
            "train.activation_checkpointing": "full",
            "train.steps": 1 + ROUNDS,
            "preview.every": 0,
        }
        cineloom("cache", {"base": "wan_lora"}, *(f"{key}={value}" for key, value in recipe.items()))
        turns = _take_turns(recipe, PlainLoop(pipeline, clips))
    ours, plain, encoding = map(min, zip(*turns, strict=True))
    yield speedup(work, ours, peer, plain, TARGET)
    yield Row("Reading and encoding, of that peer's time", "", "", f"{encoding / plain:.1%}")
    for name, sizes in {"the timed model": SMALL, **REAL}.items():
        yield Row(f"The encoders' share of the operations in {name}", "", "", f"{encoders_share(sizes):.1%}")
