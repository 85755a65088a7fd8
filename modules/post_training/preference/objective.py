"""Diffusion-DPO (Wallace et al. 2023, equation 14), which on a flow is Flow-DPO (Liu et al. 2025)."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

LEAST_PULL = 0.1  # the share of the anchor that remains where all pairs tie


class Fit(NamedTuple):
    """How the model compares with the reference on noised clips. Both are `[pairs]`."""

    gain: Tensor  # the reference's denoising loss less the model's
    drift: Tensor  # the mean squared distance between their predictions


def preference_loss(first: Fit, second: Fit, order: Tensor, beta: float, anchor: float) -> dict[str, Tensor]:
    """The loss of each pair, and what is logged beside it.

    `order` is 1 where the first clip is preferred, -1 where the second is, and 0 for a tie. A tie teaches
    nothing, and is left out of the accuracy and the margin.
    """
    margin, drift = beta / 2 * order * (first.gain - second.gain), first.drift + second.drift
    # At the start the first term's slope is beta / 4, in those pairs that do not tie. So `anchor` means the
    # same at any beta and share of ties. It holds all clips, or a few pairs' noise would go unchecked.
    pull = anchor * beta / 4 * order.abs().mean().clamp(min=LEAST_PULL)
    loss = -F.logsigmoid(margin) + pull * drift
    margin, decided = margin.detach(), order.abs().sum().clamp(min=1)
    return {
        "loss": loss,
        "accuracy": (1 + margin.sign().sum() / decided) / 2,
        "margin": margin.sum() / decided,
        "drift": drift.detach() / 2,
    }
