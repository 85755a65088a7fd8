"""Sends tensors to the device without making the host wait for it."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. The caller may drop the original at once.

    A plain `.to` waits for all the work that a CUDA device has queued, and `non_blocking` does not. But only
    CUDA makes that safe: MPS may read the source after it is freed, and the host may read too early.
    """
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")
