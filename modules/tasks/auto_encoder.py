"""Fitting an autoencoder."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from ...utils.errors import UserError
from ...utils.interfaces.base import implements
from ...utils.interfaces.data import Bucket, ClipBatch
from ...utils.interfaces.training import Task
from ...utils.registry import TASK
from ..pixels import check_buckets, to_pixels

log = logging.getLogger(__name__)


@TASK.register_class("auto_encoder")
class AutoEncoderTask(Task):
    """Squared reconstruction error plus a small KL term.

    Args:
        edge_weight: of the squared error in the differences between neighbouring pixels. It keeps outlines,
            which are too few pixels to count in the plain error.
    """

    fixed_shapes = fixed_calls = takes_clips = True

    def __init__(
        self,
        auto_encoder: Any,
        buckets: Sequence[Bucket],
        kl_weight: NonNegativeFloat = 1e-4,
        edge_weight: NonNegativeFloat = 0.0,
    ) -> None:
        if auto_encoder is None or not implements(auto_encoder.calibrate):
            raise UserError("auto_encoder: to be fitted, it needs forward(pixels) and calibrate(encoded)")
        check_buckets(auto_encoder, None, buckets)
        self.model, self.kl_weight, self.edge_weight = auto_encoder, kl_weight, edge_weight

    def loss(self, model: nn.Module, batch: ClipBatch) -> Tensor:
        pixels = to_pixels(batch["video"])
        reconstruction, kl = model(pixels)
        error = reconstruction.float() - pixels
        loss: Tensor = _mean_square(error) + self.kl_weight * kl
        if self.edge_weight:
            loss = loss + self.edge_weight * (
                _mean_square(error.diff(dim=3)) + _mean_square(error.diff(dim=4))
            )
        return loss

    def calibrate(self, batches: Sequence[ClipBatch]) -> None:
        """Measure the latent scale on these batches."""
        self.model.eval()
        encoded = [self.model.encode(to_pixels(batch["video"])) for batch in batches]
        # The buckets' shapes differ, so all positions are laid out in one row.
        positions = torch.cat([item.transpose(0, 1).flatten(1) for item in encoded], dim=1)
        self.model.calibrate(positions[None, :, None, None])
        errors = [
            (self.model.decode(self.model.sample_latents(item)) - to_pixels(batch["video"])).square().mean()
            for item, batch in zip(encoded, batches, strict=True)
        ]
        log.info(
            "The fitted autoencoder reaches a PSNR of %.1f dB",
            10 * torch.log10(4 / torch.stack(errors).mean()),
        )


def _mean_square(x: Tensor) -> Tensor:
    return x.square().flatten(1).mean(1)
