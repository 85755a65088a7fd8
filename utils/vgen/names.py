"""Translates the names of the 3D UNet's tensors to and from VGen's. The shapes are the same."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

# VGen's spelling, then ours, of each run of a name's dotted parts that differs.
_RENAMED = (
    ("fps_embedding", "fps_embed"),
    ("in_layers.0", "first.norm"),
    ("in_layers.2", "first.conv"),
    ("emb_layers.1", "time_proj"),
    ("out_layers.0", "second.norm"),
    ("out_layers.3", "second.conv"),
    ("skip_connection", "skip"),
    ("temopral_conv.conv1.0", "temporal_convs.0.norm"),
    ("temopral_conv.conv1.2", "temporal_convs.0.conv"),
    *((f"temopral_conv.conv{i + 1}.0", f"temporal_convs.{i}.norm") for i in (1, 2, 3)),
    *((f"temopral_conv.conv{i + 1}.3", f"temporal_convs.{i}.conv") for i in (1, 2, 3)),
    *((f"transformer_blocks.0.{part}", part) for part in ("norm1", "norm2", "norm3", "attn1", "attn2")),
    ("to_out.0", "to_out"),
    ("transformer_blocks.0.ff.net.0.proj", "ff.expand"),
    ("transformer_blocks.0.ff.net.2", "ff.contract"),
    ("op", "downsample"),
    ("out.0", "out.norm"),
    ("out.2", "out.conv"),
)


def from_vgen(named: Mapping[str, T]) -> dict[str, T]:
    """Under our names. One that is ours already stays."""
    return {_renamed(name, _RENAMED): value for name, value in named.items()}


def to_vgen(named: Mapping[str, T]) -> dict[str, T]:
    back = tuple((ours, theirs) for theirs, ours in _RENAMED)
    return {_renamed(name, back): value for name, value in named.items()}


def vgen_spelling(model: object, state: Mapping[str, T], names: Iterable[str]) -> dict[str, str]:
    """VGen's form of each of the model's `names`, if `state` is in that form. Its owner knows no other."""
    ours = getattr(model, "rename_to_vgen", dict)({name: name for name in names})
    return {name: theirs for theirs, name in ours.items()} if state.keys() <= ours.keys() else {}


def _renamed(name: str, pairs: tuple[tuple[str, str], ...]) -> str:
    for old, new in pairs:
        name = f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]
    return name
