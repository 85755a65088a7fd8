"""Translates the 3D UNet's tensors to and from those of diffusers' UNet3DConditionModel."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from ....utils.errors import UserError

FIRST_HEADS = 8  # diffusers fixes the heads of the first temporal transformer

# diffusers' spelling, then ours, within a layer.
_RESIDUAL = (
    ("norm1", "first.norm"),
    ("conv1", "first.conv"),
    ("time_emb_proj", "time_proj"),
    ("norm2", "second.norm"),
    ("conv2", "second.conv"),
    ("conv_shortcut", "skip"),
)
_TEMPORAL_CONVS = (
    *((f"conv{i + 1}.0", f"temporal_convs.{i}.norm") for i in range(4)),
    *((f"conv{i + 1}.{3 if i else 2}", f"temporal_convs.{i}.conv") for i in range(4)),
)
_TRANSFORMER = (
    *((part, part) for part in ("norm", "proj_in", "proj_out")),
    *((f"transformer_blocks.0.norm{i}", f"norm{i}") for i in (1, 2, 3)),
    *((f"transformer_blocks.0.attn{i}.to_{x}", f"attn{i}.to_{x}") for i in (1, 2) for x in "qkv"),
    *((f"transformer_blocks.0.attn{i}.to_out.0", f"attn{i}.to_out") for i in (1, 2)),
    ("transformer_blocks.0.ff.net.0.proj", "ff.expand"),
    ("transformer_blocks.0.ff.net.2", "ff.contract"),
)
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
    ours = dict(_module_names(outline))
    return {
        _renamed(name, ours): value[..., None] if _is_pointwise(name, value, 2) else value
        for name, value in state.items()
    }


def to_diffusers_state(state: Mapping[str, Tensor], outline: Outline) -> dict[str, Tensor]:
    theirs = {ours: name for name, ours in _module_names(outline)}
    renamed = {_renamed(name, theirs): tensor for name, tensor in state.items()}
    return {name: t[..., 0] if _is_pointwise(name, t, 3) else t for name, t in renamed.items()}


def _is_pointwise(name: str, value: object, ndim: int) -> bool:
    return isinstance(value, Tensor) and value.ndim == ndim and bool(_POINTWISE.fullmatch(name))


def _renamed(name: str, modules: Mapping[str, str]) -> str:
    module, dot, leaf = name.rpartition(".")
    return modules.get(module, module) + dot + leaf


def _module_names(outline: Outline) -> Iterator[tuple[str, str]]:
    """diffusers' name and ours, for each module that holds tensors."""
    yield from (("time_embedding.linear_1", "time_embed.0"), ("time_embedding.linear_2", "time_embed.2"))
    yield from (("conv_in", "input_blocks.0.0"), ("conv_norm_out", "out.norm"), ("conv_out", "out.conv"))
    yield from ((f"transformer_in.{a}", f"input_blocks.0.1.{b}") for a, b in _TRANSFORMER)
    yield from _stage("mid_block", 0, "middle_block", 0)
    yield from _stage("mid_block", 1, "middle_block", 3)
    stages = outline.depth + 1  # per level: on the way down, the last of them halves the size
    for level, has_attention in enumerate(outline.attention):
        up = len(outline.attention) - 1 - level
        for layer in range(outline.depth):
            yield from _stage(f"down_blocks.{level}", layer, f"input_blocks.{1 + level * stages + layer}", 0)
        for layer in range(stages):
            yield from _stage(f"up_blocks.{up}", layer, f"output_blocks.{up * stages + layer}", 0)
        yield f"down_blocks.{level}.downsamplers.0.conv", f"input_blocks.{(level + 1) * stages}.downsample"
        last = f"output_blocks.{up * stages + outline.depth}"
        yield f"up_blocks.{up}.upsamplers.0.conv", f"{last}.{3 if has_attention else 1}.conv"


def _stage(block: str, layer: int, stage: str, start: int) -> Iterator[tuple[str, str]]:
    """A residual block, at position `start` in our stage, and the two transformers that may follow it."""
    for kind, offset, parts in (
        ("resnets", 0, _RESIDUAL),
        ("temp_convs", 0, _TEMPORAL_CONVS),
        ("attentions", 1, _TRANSFORMER),
        ("temp_attentions", 2, _TRANSFORMER),
    ):
        yield from ((f"{block}.{kind}.{layer}.{a}", f"{stage}.{start + offset}.{b}") for a, b in parts)
