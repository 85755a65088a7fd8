"""The Frechet distance between the features of real and of generated clips (Heusel et al. 2017)."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.config.schema import FilePath, Spec
from ...utils.errors import UserError
from ...utils.interfaces.components import Embedder
from ...utils.interfaces.metrics import Metric
from ...utils.registry import EMBEDDER, METRIC
from ..pixels import to_frames
from ..pretrained.feature_extractors import FrameFeatures
from .i3d import I3d

DEFAULT_NETWORK = "facebook/dinov2-small"
OVER_TIME = "each clip is its frames' mean feature, and their mean absolute change from frame to frame"


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """Between the Gaussians that fit two sets of rows, `[samples, dim]`.

    With the covariances as `A'A` and `B'B`, the trace of the root of their product is the sum of the singular
    values of `AB'`. That needs no matrix root, and is exact for fewer samples than dimensions too.
    """
    a, b = a.double(), b.double()
    root_a, root_b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in (a, b))
    shared = torch.linalg.svdvals(root_a @ root_b.T).sum()
    spread = root_a.square().sum() + root_b.square().sum() - 2 * shared
    return float(((a.mean(0) - b.mean(0)).square().sum() + spread).clamp(min=0))


@METRIC.register_class("frechet")
class Frechet(Metric, nn.Module):
    """Lower is better. It compares only between runs with one network and one number of samples.

    Args:
        i3d: the Kinetics-400 weights `i3d_pretrained_400.pt`. Only with these is it FVD, and logged as `fvd`.
        pretrained: or a vision model of transformers, which sees each frame. The default is DINOv2-small.
        embedder: or an `EMBEDDER` spec that takes pictures, whose tokens are averaged.
    """

    min_samples, best_mode = 2, "min"

    def __init__(
        self, i3d: FilePath | None = None, pretrained: str | None = None, embedder: Spec | None = None
    ) -> None:
        super().__init__()
        if sum(choice is not None for choice in (i3d, pretrained, embedder)) > 1:
            raise UserError("eval.metrics: frechet takes only one of i3d, pretrained and embedder")
        if i3d is not None:
            self.network: Any = I3d(Path(i3d))
            self.label, self.min_frames = "fvd", I3d.MIN_FRAMES
        elif embedder is not None:
            self.network = _Embedded(embedder)
        else:
            self.network = FrameFeatures("eval.metrics.frechet.pretrained", pretrained or DEFAULT_NETWORK)
        self.extractor = self.network.name
        self.preprocessing = self.network.preprocessing + ("" if i3d else f"; {OVER_TIME}")

    def measure(self, real: Tensor, generated: Tensor) -> Tensor:
        return torch.stack([self.features(real), self.features(generated)], dim=1)

    def features(self, clips: Tensor) -> Tensor:
        found: Tensor = self.network(clips)
        if found.ndim == 2 or found.shape[1] == 1:
            return found.flatten(1)
        return torch.cat([found.mean(dim=1), found.diff(dim=1).abs().mean(dim=1)], dim=1)

    def summarise(self, rows: Tensor) -> float:
        return frechet_distance(*rows.unbind(1))


class _Embedded(nn.Module):
    preprocessing = "the embedder's own, from uint8 frames; the mean of its tokens"

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        EMBEDDER.check(spec, "eval.metrics.frechet.embedder")
        self.embedder, self.name = Embedder.adapt(EMBEDDER.build(spec)), " ".join(map(str, spec.values()))
        if not self.embedder.takes_pictures:
            raise UserError(f"eval.metrics.frechet.embedder: {spec['type']} takes no pictures")

    def forward(self, clips: Tensor) -> Tensor:
        return torch.stack([self.embedder(clip).mean(dim=1) for clip in to_frames(clips).to(clips.device)])
