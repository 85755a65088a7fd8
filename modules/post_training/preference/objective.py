"""Diffusion-DPO (Wallace et al. 2023, equation 14), which on a flow is Flow-DPO (Liu et al. 2025)."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Fit(NamedTuple):
    """How the model compares with the reference on noised clips. Both are `[pairs]`."""

    gain: Tensor  # the reference's denoising loss less the model's
    drift: Tensor  # the mean squared distance between their predictions


def preference_loss(first: Fit, second: Fit, order: Tensor, beta: float, anchor: float) -> dict[str, Tensor]:
    """The loss of each pair, and what is logged beside it.

    `order` is 1 where the first clip is preferred, -1 where the second is, and 0 for a tie. A tie has no
    gradient, and is left out of the means.
    """
    margin, counts = beta / 2 * order * (first.gain - second.gain), order.abs()
    # At the start the first term's slope is beta / 4, so `anchor` means the same at any beta.
    drift = counts * (first.drift + second.drift)
    loss = -F.logsigmoid(margin) + anchor * beta / 4 * drift
    margin, decided = margin.detach(), counts.sum().clamp(min=1)
    return {
        "loss": loss,
        "accuracy": (1 + margin.sign().sum() / decided) / 2,
        "margin": margin.sum() / decided,
        "drift": drift.detach().sum() / (2 * decided),
    }
