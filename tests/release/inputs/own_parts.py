"""Parts for the built-in diffusion task that subclass nothing, and have every optional member."""

import numpy as np
import torch
from calls import noted
from torch import nn

from cineloom import AUTO_ENCODER, CONDITION, DIFFUSION, EMBEDDER, METRIC, MODEL, read_clip


@MODEL.register_class()
class Mixer(nn.Module):
    spatial_multiple = 2
    optional_parts = ("guides",)

    def __init__(self, in_dim, out_dim, context_dim, conditions):
        super().__init__()
        self.mix, self.text = nn.Conv3d(in_dim, out_dim, 1), nn.Linear(context_dim, out_dim)
        self.guides = nn.ModuleDict(
            {name: nn.Linear(shape.channels, 1) for name, shape in conditions.items()}
        )
        self.is_vector = {name: shape.compression is None for name, shape in conditions.items()}

    def forward(self, x, t, y, fps, y_mask, conditions=None):
        shift = self.text((y * y_mask[..., None]).mean(1)) + (t / 100 + fps / 50)[:, None]
        for name, given in (conditions or {}).items():
            values = given.values if self.is_vector[name] else given.values.flatten(2).mean(2)
            shift = shift.index_add(0, given.rows, self.guides[name](values).expand(-1, shift.shape[1]))
        return self.mix(x) + shift[..., None, None, None]


@AUTO_ENCODER.register_class()
class Folding(nn.Module):
    latent_channels, spatial_compression, temporal_compression, per_frame = 4, 2, 1, True

    def __init__(self):
        super().__init__()
        self.down = nn.Conv3d(3, 4, (1, 2, 2), (1, 2, 2))
        self.up = nn.ConvTranspose3d(4, 3, (1, 2, 2), (1, 2, 2))
        self.register_buffer("scale", torch.ones(()))

    def encode(self, pixels):
        return self.down(pixels)

    def sample_latents(self, encoded):
        return (encoded + 0.1 * torch.randn_like(encoded)) * self.scale

    def decode(self, latents):
        return self.up(latents / self.scale)

    def forward(self, pixels):
        encoded = self.encode(pixels)
        return self.up(encoded), encoded.square().flatten(1).mean(1)

    @noted
    def calibrate(self, encoded):
        self.scale.fill_(1 / encoded.std())


@EMBEDDER.register_class()
class LetterCodes(nn.Module):
    dim = 3

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(128, self.dim)

    def forward(self, texts):
        codes = torch.tensor([list(text.encode().ljust(16, b"\0")[:16]) for text in texts])
        return self.table(codes), codes > 0


@DIFFUSION.register_class()
class StraightPath:
    num_timesteps = 100

    def loss(self, denoise, x0):
        return self._loss(denoise, x0, torch.rand(len(x0)))

    @noted
    def loss_at(self, denoise, x0, levels):
        return self._loss(denoise, x0, levels)

    def _loss(self, denoise, x0, levels):
        noisy = x0.lerp(torch.randn_like(x0), levels[:, None, None, None, None])
        return (denoise(noisy, levels * self.num_timesteps) - x0).square().flatten(1).mean(1)

    def sample(self, denoise, noise, *, steps, generators):
        return denoise(noise, torch.full((len(noise),), float(self.num_timesteps)))


@CONDITION.register_class()
class Tint:
    channels, is_vector = 3, True

    def __call__(self, pixels):
        return pixels.flatten(2).mean(2)

    @noted
    def from_file(self, file, bucket, minus=None):
        first, second = (read_clip(path, 1, 8).mean((0, 1, 2)) for path in (file, minus))
        return torch.tensor(first - second, dtype=torch.float32)[None] / 8


@CONDITION.register_class()
class LatentMean(nn.Module):
    on_latents, channels = True, 2

    def __init__(self, latent_channels):
        super().__init__()
        self.project = nn.Conv3d(latent_channels, self.channels, 1)

    def forward(self, latents):
        return self.project(latents)

    @noted
    def read(self, file, bucket):
        return np.repeat(read_clip(file, 1, 8, size=(bucket.width, bucket.height)), bucket.frames, axis=0)


@CONDITION.register_class()
class Change:
    channels, min_frames = 3, 2

    def __call__(self, pixels):
        return (pixels - pixels[:, :, [1]]).abs()


@METRIC.register_class()
class Errors:
    def measure(self, real, generated, reconstructed, captions):
        errors = (real - generated).abs() + (real - reconstructed).abs()
        return errors.flatten(1).mean(1) * torch.tensor([len(caption) for caption in captions])
