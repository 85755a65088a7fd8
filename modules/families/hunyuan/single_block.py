"""HunyuanVideo's single-stream block, in less memory than diffusers runs it in."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class Tail(nn.Module):
    """All that follows a block's attention. It goes token by token, so it can run in chunks."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._block: list[Any] = [block]  # in a list, its layers keep their one name

    def modules(self, *_: Any, **__: Any) -> Iterator[nn.Module]:
        yield from (self, *self._block[0].proj_mlp.modules(), *self._block[0].proj_out.modules())

    def forward(self, tokens: Tensor) -> Tensor:
        (block,), (attended, normed) = self._block, tokens.chunk(2, dim=-1)
        out: Tensor = block.proj_out(torch.cat([attended, block.act_mlp(block.proj_mlp(normed))], dim=-1))
        return out


def make_lean(block: Any) -> None:
    block.tail, block.forward = Tail(block), partial(_forward, block)


def _forward(
    block: Any, clip: Tensor, text: Tensor, time: Tensor, mask: Tensor, angles: Any, *unused: Any
) -> tuple[Tensor, Tensor]:
    lengths, tokens = [clip.shape[1], text.shape[1]], torch.cat([clip, text], dim=1)
    normed, gate = block.norm(tokens, emb=time)
    attended = torch.cat(block.attn(*normed.split(lengths, dim=1), mask, image_rotary_emb=angles), dim=1)
    tokens = tokens + gate[:, None] * block.tail(torch.cat([attended, normed.to(attended.dtype)], dim=-1))
    return tokens[:, : lengths[0]], tokens[:, lengths[0] :].clone()  # a view would keep the clip's alive
