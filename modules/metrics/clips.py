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
GRID = 8  # cells along each side of a frame, in which `diversity` compares colours


@METRIC.register_class("clip_similarity")
class ClipSimilarity(Metric, nn.Module):
    """The cosine between CLIP's embeddings of a caption and of each frame made for it. Higher is better.

    Args:
        pretrained: a CLIP model's hub name or transformers folder.
    """

    best_mode = "max"
    key = "eval.metrics.clip_similarity.pretrained"  # for messages

    def __init__(self, pretrained: str = "openai/clip-vit-base-patch32") -> None:
        super().__init__()
        self.clip = Clip(self.key, pretrained)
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

    min_frames, shows_collapse = 2, True
    extractor = "pyramidal Lucas-Kanade flow"

    def measure(self, generated: Tensor) -> Tensor:
        return torch.stack([optical_flow(clip[None]).square().sum(dim=1).sqrt().mean() for clip in generated])


@METRIC.register_class("diversity")
class Diversity(Metric):
    """How far two clips for one caption and two seeds lie apart, from 0 for the same clip to 1.

    It is the root mean square difference between their frames' colours on a coarse grid, on which layout,
    colour and movement count and grain averages out.
    """

    best_mode, shows_collapse = "max", True
    extractor, preprocessing = "mean colours", f"{GRID}x{GRID} cells of each frame"

    def measure(self, generated: Tensor, resampled: Tensor) -> Tensor:
        difference = (generated - resampled).flatten(1, 2)
        # A square would keep the grain's variance. Even and odd columns share the picture but not the grain.
        even, odd = (F.adaptive_avg_pool2d(difference[..., first::2], GRID) for first in (0, 1))
        return (even * odd).flatten(1).mean(dim=1).clamp(min=0).sqrt() / 2


@METRIC.register_class("psnr")
class Psnr(Metric):
    """How well the autoencoder returns held-out clips, in dB. No sample can be sharper than that."""

    extractor, best_mode = "the run's autoencoder", "max"

    def measure(self, real: Tensor, reconstructed: Tensor) -> Tensor:
        error = (real - reconstructed).square().flatten(1).mean(dim=1)
        return (10 * torch.log10(4 / error)).clamp(max=BEST_PSNR)
