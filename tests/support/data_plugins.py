"""Tiny encoders and a task that report what they do, in the file that `EVENTS` names."""

import os
import signal
from types import SimpleNamespace

import torch
from einops import rearrange
from torch import nn

from cineloom import AUTO_ENCODER, EMBEDDER, HOOK, TASK
from cineloom.engine.data import workers
from cineloom.modules.embedders.hashed import HashEmbedder
from cineloom.modules.tasks.diffusion import DiffusionTask

if os.environ.get("SPAWN_WORKERS"):
    workers.sys = SimpleNamespace(platform="darwin")


def report(*words):
    if path := os.environ.get("EVENTS"):
        with open(path, "a") as log:  # noqa: PTH123
            log.write(" ".join(map(str, words)) + "\n")


class ReportsMoves(nn.Module):
    def to(self, *arguments, **options):
        report("move", type(self).__name__)
        return super().to(*arguments, **options)


@AUTO_ENCODER.register_class()
class TinyEncoder(ReportsMoves):
    """Its weights follow from `ENCODER_SEED`, so that they can change while the config does not."""

    latent_channels, spatial_compression, temporal_compression, chunk_size = 4, 2, 1, 4

    def __init__(self, per_frame: bool = True):
        super().__init__()
        torch.manual_seed(int(os.environ.get("ENCODER_SEED", 0)))
        self.per_frame, self.convolution, self.calls = per_frame, nn.Conv2d(3, 8, 2, 2), 0

    def encode(self, pixels):
        self.calls += 1
        if self.calls == int(os.environ.get("KILL_AT_CALL", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        report("encode", len(pixels) * pixels.shape[2])
        frames = rearrange(pixels, "b c t h w -> (b t) c h w").contiguous(memory_format=torch.channels_last)
        encoded = rearrange(self.convolution(frames), "(b t) c h w -> b c t h w", b=len(pixels))
        return encoded if self.per_frame else encoded.cumsum(2)

    def sample_latents(self, encoded):
        mean, spread = encoded.float().chunk(2, dim=1)
        return mean + spread * torch.randn_like(mean)

    def decode(self, latents):
        return latents[:, :3].repeat_interleave(2, 3).repeat_interleave(2, 4)


@EMBEDDER.register_class()
class TinyEmbedder(ReportsMoves, HashEmbedder):
    def forward(self, texts):
        for text in texts:
            report("embed", text)
        return super().forward(texts)


@EMBEDDER.register_class()
class PlainEmbedder:
    dim = 16

    def __call__(self, texts):
        return HashEmbedder(16, 4)(texts).tokens


@TASK.register_class()
class Watched(DiffusionTask):
    def loss(self, model, batch):
        if model.training and "video" in batch:
            for clip, caption in zip(batch["video"], batch["caption"], strict=True):
                is_blank = bool((clip.flatten(1).float().std(1) < 1).any())
                report("blank" if is_blank else "sample", "x".join(map(str, clip.shape[:3])), caption)
        return super().loss(model, batch)


@HOOK.register_class()
class Steps:
    def after_step(self, training):
        report("step", training.step)
