"""Reads the autoencoder in a checkpoint of the original Stable Diffusion code (LDM)."""

import re
from typing import Any

from ....utils.errors import UserError
from ....utils.libraries import library
from ...autoencoders.kl import FILE_FORMATS, State

PREFIX = "first_stage_model."
_BLOCK = re.compile(r"encoder\.down\.(\d+)\.block\.(\d+)\.conv1\.weight")
_LEVEL_ATTENTION = re.compile(r"(en|de)coder\.(down|up)\.\d+\.attn\.")


def read_autoencoder(state: State, source: str) -> tuple[dict[str, Any], State] | None:
    """What is no part of the network, such as a discriminator, is left out."""
    prefix = PREFIX if any(name.startswith(PREFIX) for name in state) else ""
    own = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
    if not any(map(_BLOCK.fullmatch, own)):
        return None
    convert = library("diffusers.loaders.single_file_utils").convert_ldm_vae_checkpoint
    architecture = _architecture(own, source)
    levels = architecture["block_out_channels"]  # the converter only counts them
    converted = convert(own, {"down_block_types": levels, "up_block_types": levels})
    return architecture, {name: tensor for name, tensor in converted.items() if tensor is not None}


def _architecture(state: State, source: str) -> dict[str, Any]:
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


FILE_FORMATS.append(read_autoencoder)
