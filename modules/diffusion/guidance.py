"""Classifier-free guidance (Ho and Salimans 2022)."""

import torch
from torch import Tensor

from ...utils.interfaces.components import Denoise


def guided(conditional: Denoise, unconditional: Denoise, scale: float, rescale: float = 0.0) -> Denoise:
    """A denoiser that extrapolates from the unconditional prediction through the conditional one.

    The eps, x0, v and flow targets are affine in each other, so this one formula guides them all.
    `rescale` blends in a copy with the conditional prediction's deviation (Lin et al. 2024, section 3.4).
    """
    if scale == 1:
        return conditional

    def denoise(x: Tensor, t: Tensor) -> Tensor:
        # The scale magnifies rounding errors, so the difference is taken in float32.
        prediction, baseline = conditional(x, t).float(), unconditional(x, t).float()
        result = baseline + scale * (prediction - baseline)
        return result.lerp(_with_deviation_of(prediction, result), rescale) if rescale else result

    return denoise


def _with_deviation_of(reference: Tensor, x: Tensor) -> Tensor:
    """Each item of `x`, scaled. One that is constant, as from an untrained model, stays as it is."""
    wanted, present = (t.std(dim=tuple(range(1, x.ndim)), keepdim=True) for t in (reference, x))
    return x * torch.where(present > 0, wanted / present, 1)
