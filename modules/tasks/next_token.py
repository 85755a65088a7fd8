"""The loss that captioning and language modelling share."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

PADDING = -100


def next_token_loss(
    logits_after: Callable[[Tensor], Tensor], rows: Sequence[Sequence[int]], device: torch.device
) -> Tensor:
    """The mean cross-entropy of every token but each row's first.

    Padding comes last, where a causal model never sees it, so no mask is needed.
    """
    length = max(map(len, rows))
    tokens = torch.tensor([[*row, *[PADDING] * (length - len(row))] for row in rows])
    tokens = tokens.to(device, non_blocking=True)
    logits = logits_after(tokens[:, :-1].clamp(min=0))
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten(), ignore_index=PADDING)
