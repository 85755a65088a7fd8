"""The types that frozen weights are stored in.

A quantised weight is one row of bytes, which shards, moves and is saved like any other tensor: its values,
a float32 scale for each block of them, and for the 8-bit types the 256 levels that the values index.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.deferred import Deferred, loaded
from ...utils.libraries import library

BITS = {"int8": 8, "fp8": 8, "nf4": 4}  # NormalFloat is from Dettmers et al. 2023
BLOCK = 64  # values that share a scale


class Packing(NamedTuple):
    kind: str  # `bf16`, or one of BITS
    shape: torch.Size  # of the weight

    @property
    def key(self) -> str:
        """The stored parameter's name in its layer."""
        return f"weight_{self.kind}" if self.kind in BITS else "weight"

    def deferred(self, weight: Tensor, device: torch.device) -> Deferred:
        """The stored form of `weight`, which is computed on `device` when it is used."""
        if self.kind not in BITS:
            return Deferred(self.shape, torch.bfloat16, lambda: loaded(weight).to(torch.bfloat16))
        return Deferred(
            [sum(self._sizes())], torch.uint8, lambda: self._pack(loaded(weight).to(device)).cpu()
        )

    def unpack(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        if self.kind not in BITS:
            return stored.to(dtype)
        values, scales, levels = stored.split(self._sizes())
        scales, kernels = scales.view(torch.float32), torch.ops.bitsandbytes
        if self.kind == "nf4":
            weight = kernels.dequantize_4bit(
                values[:, None], scales, BLOCK, "nf4", [len(scales), BLOCK], dtype
            )
        else:
            weight = kernels.dequantize_blockwise(values, scales, levels.view(torch.float32), BLOCK, dtype)
        return weight.view(-1)[: self.shape.numel()].view(self.shape)  # type: ignore[no-any-return]

    def _pack(self, weight: Tensor) -> Tensor:
        # Through float32, so that the result depends on the values alone, and not on their file's type.
        blocks = F.pad(weight.detach().flatten().float(), (0, -weight.numel() % BLOCK)).view(-1, BLOCK)
        if self.kind == "nf4":
            parts = torch.ops.bitsandbytes.quantize_4bit(blocks, BLOCK, "nf4", torch.uint8)
        else:
            levels = _levels(self.kind).to(weight.device)
            parts = *torch.ops.bitsandbytes.quantize_blockwise(blocks, levels, BLOCK), levels
        return torch.cat([part.view(-1).view(torch.uint8) for part in parts])

    def _sizes(self) -> list[int]:
        blocks, bits = math.ceil(self.shape.numel() / BLOCK), BITS[self.kind]
        return [blocks * BLOCK * bits // 8, 4 * blocks, 4 * 256 * (bits == 8)]


def packing(kind: str, shape: torch.Size) -> Packing:
    if kind in BITS:
        library("bitsandbytes")  # registers its kernels
    return Packing(kind, shape)


def unpacked_state(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """A checkpoint's weights for `module`, with those that are quantised as float32 again, once read."""
    shapes, plain = {name: tensor.shape for name, tensor in module.state_dict().items()}, {}
    for key, value in state.items():
        name, _, kind = key.rpartition("_")
        if kind in BITS and key not in shapes and name in shapes:
            stored_as = packing(kind, shapes[name])
            key, value = name, Deferred(shapes[name], torch.float32, partial(_unpacked, stored_as, value))
        plain[key] = value
    return plain


def _unpacked(stored_as: Packing, stored: Tensor) -> Tensor:
    return stored_as.unpack(loaded(stored), torch.float32)


def _levels(kind: str) -> Tensor:
    """The type's values, rising from -1 to 1."""
    patterns = torch.arange(256, device="cpu").to(torch.uint8)
    if kind == "int8":
        levels = patterns.view(torch.int8).clamp(min=-127).float()
    else:
        levels = patterns.view(torch.float8_e4m3fn).float().nan_to_num(0)
    return levels.sort().values / levels.max()
