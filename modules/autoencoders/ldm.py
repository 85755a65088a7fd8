"""Reads the autoencoder in a checkpoint of the original Stable Diffusion code (LDM)."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...utils.errors import UserError

PREFIX = "first_stage_model."
_BLOCK = re.compile(r"encoder\.down\.(\d+)\.block\.(\d+)\.conv1\.weight")
_LEVEL_ATTENTION = re.compile(r"(en|de)coder\.(down|up)\.\d+\.attn\.")


def autoencoder_state(state: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """The autoencoder's own tensors, or None if the names are not LDM's."""
    prefix = PREFIX if any(name.startswith(PREFIX) for name in state) else ""
    own = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
    return own if any(map(_BLOCK.fullmatch, own)) else None


def architecture(state: Mapping[str, Tensor], source: str) -> dict[str, Any]:
    """The arguments of diffusers' AutoencoderKL that the tensors' shapes imply."""
    if name := next(filter(_LEVEL_ATTENTION.match, state), None):
        raise UserError(f"{source}: has attention outside the middle block ({name}), which is not supported")
    if "post_quant_conv.weight" not in state:
        raise UserError(f"{source}: is not a KL autoencoder, since post_quant_conv.weight is missing")
    blocks = {(int(m[1]), int(m[2])): len(t) for name, t in state.items() if (m := _BLOCK.fullmatch(name))}
    return {
        "block_out_channels": [*{level: blocks[level, layer] for level, layer in sorted(blocks)}.values()],
        "layers_per_block": 1 + max(layer for _, layer in blocks),
        "latent_channels": len(state["post_quant_conv.weight"]),
        "mid_block_add_attention": any(".mid.attn_1." in name for name in state),
    }


def to_diffusers_names(state: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """What is no part of the network, such as a discriminator, is left out."""
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    converted: dict[str, Tensor] = convert_ldm_vae_checkpoint(dict(state), config)
    return {name: tensor for name, tensor in converted.items() if tensor is not None}
