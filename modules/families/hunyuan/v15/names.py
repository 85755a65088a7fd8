"""HunyuanVideo 1.5's layer names. ComfyUI runs it as a HunyuanVideo, and so fuses its projections."""

from .....utils.layer_names import OriginalNames, within
from ..names import COMMON, EMBEDDER, SWAPPED

NAMES = OriginalNames(
    {
        **COMMON,
        **within("time_in", "time_embed.timestep_embedder", EMBEDDER),
        **within(
            "byt5_in",
            "context_embedder_2",
            {"layernorm": "norm", "fc1": "linear_1", "fc2": "linear_2", "fc3": "linear_3"},
        ),
        **within(
            "vision_in.proj",
            "image_embedder",
            {"0": "norm_in", "1": "linear_1", "3": "linear_2", "4": "norm_out"},
        ),
        "cond_type_embedding": "cond_type_embed",
        # Tencent and kohya's trainer keep them apart.
        **{f"double_blocks.*.img_attn_{x}": f"transformer_blocks.*.attn.to_{x}" for x in "qkv"},
        **{f"double_blocks.*.txt_attn_{x}": f"transformer_blocks.*.attn.add_{x}_proj" for x in "qkv"},
    },
    SWAPPED,
)
