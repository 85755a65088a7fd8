"""Classifier-free guidance (Ho and Salimans 2022)."""

from torch import Tensor

from ...utils.interfaces.components import Denoise


def guided(conditional: Denoise, unconditional: Denoise, scale: float) -> Denoise:
    """A denoiser that extrapolates from the unconditional prediction through the conditional one.

    The eps, x0 and v targets are affine in each other, so this one formula guides them all.
    """
    if scale == 1:
        return conditional

    def denoise(x: Tensor, t: Tensor) -> Tensor:
        # The scale magnifies rounding errors, so the difference is taken in float32.
        prediction, baseline = conditional(x, t).float(), unconditional(x, t).float()
        return baseline + scale * (prediction - baseline)

    return denoise
