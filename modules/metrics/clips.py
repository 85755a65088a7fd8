"""Metrics that are a mean over clips."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.interfaces.metrics import Metric
from ...utils.registry import METRIC
from ..filters import optical_flow
from ..pretrained.feature_extractors import Clip, FrameFeatures
from .frechet import DEFAULT_NETWORK

BEST_PSNR = 100.0  # of a clip that comes back unchanged


@METRIC.register_class("clip_similarity")
class ClipSimilarity(Metric, nn.Module):
    """The cosine between CLIP's embeddings of a caption and of each frame made for it. Higher is better.

    Args:
        pretrained: a CLIP model's hub name or transformers folder.
    """

    best_mode = "max"

    def __init__(self, pretrained: str = "openai/clip-vit-base-patch32") -> None:
        super().__init__()
        self.clip = Clip("eval.metrics.clip_similarity.pretrained", pretrained)
        self.tokenizer = self.clip.source and self.clip.source.load_tokenizer()
        self.extractor, self.preprocessing = pretrained, self.clip.preprocessing

    def measure(self, generated: Tensor, captions: list[str]) -> Tensor:
        frames = self.clip.frames(generated).mean(dim=1)
        return (frames * self.clip.texts(self.tokenizer, captions)).sum(dim=-1)


@METRIC.register_class("temporal_consistency")
class TemporalConsistency(Metric, nn.Module):
    """The cosine between the features of neighbouring frames. A still clip has 1, so read it with `motion`.

    Args:
        pretrained: a vision model of transformers.
    """

    min_frames, best_mode = 2, "max"

    def __init__(self, pretrained: str = DEFAULT_NETWORK) -> None:
        super().__init__()
        self.network = FrameFeatures("eval.metrics.temporal_consistency.pretrained", pretrained)
        self.extractor, self.preprocessing = pretrained, self.network.preprocessing

    def measure(self, generated: Tensor) -> Tensor:
        features = self.network(generated)
        return F.cosine_similarity(features[:, 1:], features[:, :-1], dim=-1).mean(dim=1)


@METRIC.register_class("motion")
class AmountOfMotion(Metric):
    """The mean length of the optical flow in the generated clips, in pixels per frame."""

    min_frames = 2
    extractor = "pyramidal Lucas-Kanade flow"

    def measure(self, generated: Tensor) -> Tensor:
        return torch.stack([optical_flow(clip[None]).square().sum(dim=1).sqrt().mean() for clip in generated])


@METRIC.register_class("psnr")
class Psnr(Metric):
    """How well the autoencoder returns held-out clips, in dB. No sample can be sharper than that."""

    extractor, best_mode = "the run's autoencoder", "max"

    def measure(self, real: Tensor, reconstructed: Tensor) -> Tensor:
        error = (real - reconstructed).square().flatten(1).mean(dim=1)
        return (10 * torch.log10(4 / error)).clamp(max=BEST_PSNR)
