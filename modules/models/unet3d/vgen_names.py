"""Translates the names of the 3D UNet's tensors to and from VGen's. The shapes are the same."""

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


def from_vgen_name(name: str) -> str:
    """Our name for one of VGen's. One of ours comes back unchanged."""
    for theirs, ours in _RENAMED:
        name = _replace_parts(name, theirs, ours)
    return name


def to_vgen_name(name: str) -> str:
    """VGen's name for one of ours."""
    for theirs, ours in _RENAMED:
        name = _replace_parts(name, ours, theirs)
    return name


def _replace_parts(name: str, old: str, new: str) -> str:
    return f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]
