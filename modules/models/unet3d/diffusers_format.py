"""Translates the 3D UNet's architecture and tensors to and from diffusers' UNet3DConditionModel."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ....utils.errors import NoCounterpart, UserError
from .layers import NORM_GROUPS

if TYPE_CHECKING:
    from .unet import UNet3D

FIRST_HEADS = 8  # diffusers fixes the heads of the first temporal transformer
#: The settings that diffusers offers, and the one value that UNet3D has for each.
FIXED = {
    "norm_num_groups": NORM_GROUPS,
    "norm_eps": 1e-5,
    "act_fn": "silu",
    "downsample_padding": 1,
    "mid_block_scale_factor": 1,
    "time_cond_proj_dim": None,
}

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


def to_diffusers_config(model: "UNet3D") -> dict[str, Any]:
    """The arguments of UNet3DConditionModel that give this model's architecture."""
    for name, found, needed in (
        ("use_fps_condition", model.fps_embed is not None, False),
        ("temporal_attention", model.temporal_attention, True),
        ("num_heads", model.num_heads, FIRST_HEADS),
        ("dim_mult[0]", model.dim_mult[0], 1),
    ):
        if found != needed:
            raise NoCounterpart(
                f"model.{name}: diffusers' UNet3DConditionModel has only {str(needed).lower()}, "
                f"and this model has {str(found).lower()}"
            )
    kinds = ["CrossAttn" * has_attention for has_attention in model.outline.attention]
    return {
        "in_channels": model.in_dim,
        "out_channels": model.out_dim,
        "cross_attention_dim": model.context_dim,
        "block_out_channels": [model.dim * mult for mult in model.dim_mult],
        "down_block_types": [f"{kind}DownBlock3D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock3D" for kind in reversed(kinds)],
        "layers_per_block": model.outline.depth,
        "attention_head_dim": model.head_dim,
    }


def from_diffusers_config(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The arguments of UNet3D for the whole config of a UNet3DConditionModel."""
    widths = config["block_out_channels"]
    down, up = ([k.startswith("CrossAttn") for k in config[f"{way}_block_types"]] for way in ("down", "up"))
    unfit = [key for key, value in FIXED.items() if config[key] != value]
    unfit += ["block_out_channels"] * any(width % widths[0] for width in widths)
    unfit += ["up_block_types"] * (down != up[::-1])
    if unfit:
        raise UserError(f"{source}: UNet3D cannot have {unfit[0]} {config[unfit[0]]}")
    return {
        "in_dim": config["in_channels"],
        "out_dim": config["out_channels"],
        "context_dim": config["cross_attention_dim"],
        "dim": widths[0],
        "dim_mult": tuple(width // widths[0] for width in widths),
        "num_res_blocks": config["layers_per_block"],
        "attn_scales": tuple(0.5**level for level, has_attention in enumerate(down) if has_attention),
        "head_dim": config["attention_head_dim"],
        "num_heads": FIRST_HEADS,
    }
