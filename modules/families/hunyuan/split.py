"""How ranks share a clip in both versions, whose attention is over the clip and the text together."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ....utils.interfaces.components import SequenceSplit, Tokens
from ...models.denoiser import parts_of


def joint_split(network: Any, single_blocks: Sequence[nn.Module] = ()) -> SequenceSplit:
    """The text stays whole on every rank. A single-stream block's layers have it after the clip."""
    blocks = [*network.transformer_blocks, *single_blocks]
    return SequenceSplit(
        network.config.num_attention_heads,
        cut=[Tokens(network.rope, dim=0), Tokens(blocks[0], "hidden_states")],
        join=[Tokens(network.proj_out)],
        attention=parts_of(blocks, "attn"),
        layers=[
            *parts_of(blocks, "attn.to_q", "attn.to_k", "attn.to_v"),
            *parts_of(network.transformer_blocks, "attn.to_out", "ff"),
            *parts_of(single_blocks, "proj_mlp", "proj_out"),
            network.proj_out,
        ],
    )
