"""A rank's slice of a clip's tokens, and the operations that need to know of the others.

Every rank computes the whole loss, and each operation here has its exact gradient. So the ranks' gradients
add up to that of the group's `size` equal losses, and averaging them, as DDP and FSDP do, gives that of one.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ....utils.errors import UserError
from .group import SequenceGroup


@dataclass(frozen=True)
class Slice:
    """All slices are equally long. Copies of the clip's last token fill them up, and nothing reads those.

    In attention and dropout, tokens that every rank has whole, such as a text's, may follow the slice.
    """

    group: SequenceGroup
    batch: int
    tokens: int  # of the whole clip

    @property
    def length(self) -> int:
        """At least 2, which tells a value for each token from one for each sample."""
        return max(2, -(-self.tokens // self.group.size))

    def cut(self, whole: Tensor, dim: int) -> Tensor:
        """A copy, since a view would keep all tokens alive."""
        places = torch.arange(self.length, device=whole.device) + self.group.rank * self.length
        return whole.index_select(dim, places.clamp(max=self.tokens - 1))

    def join(self, own: Tensor, dim: int) -> Tensor:
        slices = self.group.exchange(own.expand(self.group.size, *own.shape))
        return slices.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, self.tokens).contiguous()

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *arguments: Any,
        **named: Any,
    ) -> Tensor:
        """`scaled_dot_product_attention` on `[batch, heads, slice, width]`, with the whole clip's mask.

        As in Ulysses (Jacobs et al. 2023), a rank trades its slice of all heads for all tokens of some heads.
        """
        if dropout_p:
            raise UserError("parallel.sequence: attention that is split cannot have dropout of its own")
        if attn_mask is not None and attn_mask.ndim > 2 and attn_mask.shape[-3] > 1:
            attn_mask = attn_mask.chunk(self.group.size, dim=-3)[self.group.rank]
        q, k, v = (self._to_heads(_as_autocast(x)) for x in (query, key, value))
        return self._to_slices(F.scaled_dot_product_attention(q, k, v, attn_mask, 0.0, *arguments, **named))

    def _to_heads(self, x: Tensor) -> Tensor:
        x = rearrange(x, "b (ranks h) n d -> ranks n b h d", ranks=self.group.size)
        # Leaving the padding out masks it, and keeps the kernels that take no mask.
        clip = self.group.exchange(x[:, : self.length]).flatten(0, 1)[: self.tokens]
        tokens = torch.cat([clip, x[self.group.rank, self.length :]]) if x.shape[1] > self.length else clip
        return rearrange(tokens, "n b h d -> b h n d")

    def _to_slices(self, x: Tensor) -> Tensor:
        ranks, x = self.group.size, rearrange(x, "b h n d -> n b h d")
        clip, rest = x[: self.tokens], x[self.tokens :]
        if missing := ranks * self.length - self.tokens:
            clip = torch.cat([clip, clip.new_zeros(missing, *clip.shape[1:])])
        parts = clip.unflatten(0, (ranks, self.length))
        if len(rest):
            parts = torch.cat([parts, rest.expand(ranks, *rest.shape)], dim=1)
        # In memory the heads come after the tokens, as they do from torch's fused kernels.
        return rearrange(self.group.exchange(parts), "ranks n b h d -> b n (ranks h) d").transpose(1, 2)

    def drop(self, x: Tensor, p: float) -> Tensor:
        """Dropout of `[batch, slice, ...]` or `[batch * slice, channels]`, with the whole clip's draws."""
        own = x if x.ndim > 2 else x.unflatten(0, (self.batch, -1))
        if (further := own.shape[1] - self.length) < 0:  # it has one value for each sample
            return F.dropout(x, p)
        # A generator cannot skip to a slice's draws. The whole mask lives only until it has been cut.
        shape = len(own), self.tokens + further, *own.shape[2:]
        dtype = torch.bfloat16 if x.is_cpu else x.dtype  # only CUDA's draws depend on it
        kept = torch.native_dropout(x.new_ones(shape, dtype=dtype), p, True)[1]
        kept = torch.cat([self.cut(kept, 1), kept[:, self.tokens :]], dim=1)
        return (own * kept / (1 - p)).view_as(x)


def _as_autocast(x: Tensor) -> Tensor:
    """Rounded before it travels, as attention would round it afterwards."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
