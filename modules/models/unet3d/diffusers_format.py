"""Translates the 3D UNet's tensors to and from diffusers' UNet3DConditionModel, by way of VGen's names."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from ....utils.errors import UserError
from ....utils.vgen.names import from_vgen, to_vgen

FIRST_HEADS = 8  # diffusers fixes the heads of the first temporal transformer

# diffusers' spelling, then VGen's, within a residual block. Within the other layers, the two agree.
_RESIDUAL = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_DOWN_LAYER = re.compile(r"down_blocks\.(\d+)\.(resnets|attentions)\.(\d+)\.")
# Linear layers there, and convolutions of width 1 here.
_POINTWISE = re.compile(r"(transformer_in|.*\.temp_attentions\.\d+)\.proj_(in|out)\.weight")


class Outline(NamedTuple):
    """As much of the architecture as the tensors' names depend on."""

    attention: tuple[bool, ...]  # for each level, whether it has transformers
    depth: int  # residual blocks per level on the way down


def is_diffusers_state(state: Mapping[str, object]) -> bool:
    return any(map(_DOWN_LAYER.match, state))


def require_heads(state: Mapping[str, object], head_dim: int) -> None:
    """With other heads every tensor could still fit, and the model would compute something else."""
    first = state.get("transformer_in.proj_in.bias")
    if isinstance(first, Tensor) and (theirs := len(first) // FIRST_HEADS) != head_dim:
        raise UserError(
            f"model.head_dim: is {head_dim}, but these weights from diffusers need {theirs}, "
            f"with model.num_heads={FIRST_HEADS}"
        )


def from_diffusers_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under our names. A name that has no place here is kept, for the caller to report."""
    found = {(int(m[1]), m[2], int(m[3])) for name in state if (m := _DOWN_LAYER.match(name))}
    levels = range(1 + max(level for level, _, _ in found))
    outline = Outline(
        attention=tuple((level, "attentions", 0) in found for level in levels),
        depth=1 + max(layer for _, _, layer in found),
    )
    shaped = {name: t[..., None] if _is_pointwise(name, t, 2) else t for name, t in state.items()}
    return from_vgen(_renamed(shaped, dict(_module_names(outline))))


def to_diffusers_state(state: Mapping[str, Tensor], outline: Outline) -> dict[str, Tensor]:
    renamed = _renamed(to_vgen(state), {vgen: name for name, vgen in _module_names(outline)})
    return {name: t[..., 0] if _is_pointwise(name, t, 3) else t for name, t in renamed.items()}


def _is_pointwise(name: str, value: object, ndim: int) -> bool:
    return isinstance(value, Tensor) and value.ndim == ndim and bool(_POINTWISE.fullmatch(name))


def _renamed(state: Mapping[str, Tensor], modules: Mapping[str, str]) -> dict[str, Tensor]:
    """Each name with the innermost of these modules that holds it renamed."""
    longest_first = "|".join(map(re.escape, sorted(modules, key=len, reverse=True)))
    pattern = re.compile(rf"^(?:{longest_first})(?=\.)")
    return {pattern.sub(lambda found: modules[found[0]], name): value for name, value in state.items()}


def _module_names(outline: Outline) -> Iterator[tuple[str, str]]:
    """diffusers' name and VGen's, for each module within which the names agree."""
    yield from (("time_embedding.linear_1", "time_embed.0"), ("time_embedding.linear_2", "time_embed.2"))
    yield from (("conv_in", "input_blocks.0.0"), ("conv_norm_out", "out.0"), ("conv_out", "out.2"))
    yield "transformer_in", "input_blocks.0.1"
    yield from _stage("mid_block", 0, "middle_block", 0)
    yield from _stage("mid_block", 1, "middle_block", 3)
    stages = outline.depth + 1  # per level: on the way down, the last of them halves the size
    for level, has_attention in enumerate(outline.attention):
        up = len(outline.attention) - 1 - level
        for layer in range(outline.depth):
            yield from _stage(f"down_blocks.{level}", layer, f"input_blocks.{1 + level * stages + layer}", 0)
        for layer in range(stages):
            yield from _stage(f"up_blocks.{up}", layer, f"output_blocks.{up * stages + layer}", 0)
        yield f"down_blocks.{level}.downsamplers.0.conv", f"input_blocks.{(level + 1) * stages}.op"
        last = f"output_blocks.{up * stages + outline.depth}"
        yield f"up_blocks.{up}.upsamplers.0.conv", f"{last}.{3 if has_attention else 1}.conv"


def _stage(block: str, layer: int, stage: str, start: int) -> Iterator[tuple[str, str]]:
    """A residual block, at position `start` in our stage, and the two transformers that may follow it."""
    yield from ((f"{block}.resnets.{layer}.{a}", f"{stage}.{start}.{b}") for a, b in _RESIDUAL.items())
    yield f"{block}.temp_convs.{layer}", f"{stage}.{start}.temopral_conv"
    yield f"{block}.attentions.{layer}", f"{stage}.{start + 1}"
    yield f"{block}.temp_attentions.{layer}", f"{stage}.{start + 2}"
