"""Plugins that subclass the protocols, and define only what those require."""

import numpy as np
import torch
from torch import nn

from cineloom.utils import registry
from cineloom.utils.interfaces.components import (
    Captioner,
    Diffusion,
    Embedder,
    FittableAutoEncoder,
    Posterior,
    TextEmbedding,
)
from cineloom.utils.interfaces.conditions import Condition
from cineloom.utils.interfaces.data import Dataset
from cineloom.utils.interfaces.metrics import Metric
from cineloom.utils.interfaces.training import Hook, Input, Picture, Predicting, Visual


@registry.DISTRIBUTION.register_class()
class SubPosterior(Posterior):
    def __init__(self, parameters):
        self.mean = parameters

    def sample(self):
        return self.mean + 0.1 * torch.randn_like(self.mean)

    def mode(self):
        return self.mean

    def kl(self):
        return self.mean.square().flatten(1).mean(1)


@registry.AUTO_ENCODER.register_class()
class SubAutoEncoder(nn.Module, FittableAutoEncoder):
    latent_channels, spatial_compression, temporal_compression, per_frame = 2, 1, 1, True

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv3d(3, 2, 1), nn.Conv3d(2, 3, 1)
        self.register_buffer("scale", torch.ones(()))

    def posterior(self, encoded):
        return registry.DISTRIBUTION.build({"type": "SubPosterior"}, parameters=encoded)

    def encode(self, pixels):
        return self.down(pixels)

    def sample_latents(self, encoded):
        return self.posterior(encoded).sample() * self.scale

    def decode(self, latents):
        return self.up(latents / self.scale)

    def forward(self, pixels):
        posterior = self.posterior(self.encode(pixels))
        return self.up(posterior.sample()), posterior.kl()

    def calibrate(self, encoded):
        self.scale.fill_(1 / encoded.std())


@registry.EMBEDDER.register_class()
class SubEmbedder(Embedder):
    dim = 2

    def __call__(self, texts):
        return TextEmbedding(torch.tensor([[[len(text) / 10, text.count("1")]] for text in texts]))


@registry.DIFFUSION.register_class()
class SubDiffusion(Diffusion):
    def loss(self, denoise, x0):
        return (denoise(x0 + torch.randn_like(x0), torch.ones(len(x0))) - x0).square().flatten(1).mean(1)

    def sample(self, denoise, noise, *, steps, generators):
        return denoise(noise, torch.ones(len(noise)))


@registry.CONDITION.register_class()
class SubCondition(Condition):
    channels = 1

    def __call__(self, pixels):
        return pixels[:, :1]


@registry.METRIC.register_class()
class SubMetric(Metric):
    def measure(self, *, generated):
        return generated.flatten(1).std(1)


@registry.VISUAL.register_class()
class SubVisual(Visual):
    def __len__(self):
        return 1

    def render(self, model, index):
        return Picture(np.zeros((1, 96, 96, 3), np.uint8), 1, "black")


@registry.HOOK.register_class()
class SubHook(Hook):
    def after_step(self, training):
        training.metrics["left"] = training.total_steps - training.step


@registry.DATASETS.register_class()
class SubDataset(Dataset):
    def __len__(self):
        return 10

    def load(self, row, bucket, rng):
        return np.float32([row / 10 + rng.random()])


@registry.TASK.register_class()
class SubTask(Predicting):
    def __init__(self):
        self.model = nn.Linear(1, 1)

    def loss(self, model, batch):
        return (model(batch) - 2 * batch).square()

    def inputs(self, source):
        return [Input(str(source), float(source))]

    def predict(self, model, inputs):
        return (f"{model(torch.tensor([item])).item():.1f}" for _, item in inputs)


@registry.EMBEDDER.register_class()
class SubPictureEmbedder(nn.Module, Embedder):
    dim, takes_pictures = 3, True

    def forward(self, pictures):
        return pictures.flatten(1, 2)[:, :4].float() / 255


@registry.MODEL.register_class()
class SubCaptioner(nn.Module, Captioner):
    def __init__(self, context_dim):
        super().__init__()
        self.look, self.next = nn.Linear(context_dim, 128), nn.Embedding(128, 128)

    def tokenise(self, caption):
        return [1, *caption.encode(), 2]

    def forward(self, pictures, written):
        return self.next(written) + self.look(pictures.mean(1, keepdim=True))

    def caption(self, pictures, beams, max_tokens, length_penalty):
        return ["clip number 1"] * len(pictures)
