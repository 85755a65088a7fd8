"""Takes the padding off a text's tensors, and puts it back bit for bit.

Padding is whatever repeats at the end of a sequence. A mask does not decide, since masked or attended
positions may each have a value of their own, as CLIP's do. Those are kept.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...utils.interfaces.components import TextEmbedding

_LENGTH = " padded length"  # after a tensor's name


def without_padding(text: TextEmbedding) -> dict[str, Tensor]:
    """A batch of one on the CPU, as tensors that share no memory. A sequence keeps one of its pads."""
    tensors = {name: tensor for name, tensor in text._asdict().items() if tensor is not None}
    for name, tensor in list(tensors.items()):
        if tensor.ndim > 2 and tensor.numel():
            positions = tensor[0].flatten(1).contiguous().view(torch.uint8)
            others = (positions != positions[-1]).any(dim=1).nonzero()
            tensors[name] = tensor[:, : int(others[-1]) + 2 if len(others) else 1]
            tensors[name + _LENGTH] = torch.tensor(len(positions))
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


def with_padding(stored: Mapping[str, Tensor]) -> TextEmbedding:
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_LENGTH)}
    for name, tensor in tensors.items():
        if name + _LENGTH in stored and (lacking := int(stored[name + _LENGTH]) - tensor.shape[1]):
            tensors[name] = torch.cat([tensor, tensor[:, -1:].expand(1, lacking, *tensor.shape[2:])], dim=1)
    return TextEmbedding(**tensors)


def estimated_bytes(stored: Mapping[str, Tensor], caption: str) -> int:
    """About what is stored for a caption, given what is for a short text. A token is about 4 bytes of it."""
    total = 0
    for name, tensor in stored.items():
        length = tensor.shape[1] if name + _LENGTH in stored else 1
        most = int(stored.get(name + _LENGTH, 1))
        total += tensor.nbytes // length * min(most, length + len(caption.encode(errors="replace")) // 4)
    return total
