"""Where a clip's loss counts."""

import torch
import torch.nn.functional as F
from torch import Tensor


def loss_weights(mask: Tensor | None, latents: Tensor, keeps_first: bool) -> Tensor | None:
    """For each latent, the mean of the uint8 `[batch, frames, height, width]` mask over its pixels."""
    if mask is None and not keeps_first:
        return None
    weights = latents.new_ones(len(latents), 1, *latents.shape[2:])
    if mask is not None:
        levels = F.adaptive_avg_pool2d(mask.float() / 255, (latents.shape[3], latents.shape[4]))
        if levels.shape[1] > latents.shape[2]:  # the first frame has a latent of its own
            later = levels[:, 1:].unflatten(1, (latents.shape[2] - 1, -1)).mean(2)
            levels = torch.cat([levels[:, :1], later], dim=1)
        weights *= levels[:, None]
    if keeps_first:
        weights[:, :, 0].zero_()
    return weights
