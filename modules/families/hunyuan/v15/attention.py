"""Joint attention with a mask of keys. diffusers' has one of all pairs: 2.6 GB at 480p, in every block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .....utils.libraries import library


class JointAttention:
    """A processor for diffusers' `Attention`. Only the padding's outputs differ, which nothing reads."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor,
        image_rotary_emb: Any,
    ) -> tuple[Tensor, Tensor]:
        """`attention_mask` is `[batch, keys]`, for the clip's tokens and then the text's."""
        clip, text = hidden_states, encoder_hidden_states
        rotate = library("diffusers.models.embeddings").apply_rotary_emb

        def heads(tokens: Tensor) -> Tensor:
            return torch.unflatten(tokens, 2, (attn.heads, -1))

        def joined(own: Tensor, other: Tensor) -> Tensor:
            return torch.cat([rotate(own, image_rotary_emb, sequence_dim=1), other], dim=1).transpose(1, 2)

        out = F.scaled_dot_product_attention(
            joined(attn.norm_q(heads(attn.to_q(clip))), attn.norm_added_q(heads(attn.add_q_proj(text)))),
            joined(attn.norm_k(heads(attn.to_k(clip))), attn.norm_added_k(heads(attn.add_k_proj(text)))),
            heads(torch.cat([attn.to_v(clip), attn.add_v_proj(text)], dim=1)).transpose(1, 2),
            attention_mask[:, None, None],
        )
        clip, text = out.transpose(1, 2).flatten(2).split_with_sizes([clip.shape[1], text.shape[1]], dim=1)
        return attn.to_out[0](clip), attn.to_add_out(text)
