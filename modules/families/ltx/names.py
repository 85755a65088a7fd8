"""LTX-Video's own layer names, which ComfyUI keeps. Most are diffusers' too."""

from ....utils.layer_names import OriginalNames, within

NORMS = {"q_norm": "norm_q", "k_norm": "norm_k"}

NAMES = OriginalNames(
    {
        "patchify_proj": "proj_in",
        "adaln_single.emb.timestep_embedder.linear_1": "time_embed.emb.timestep_embedder.linear_1",
        "adaln_single.emb.timestep_embedder.linear_2": "time_embed.emb.timestep_embedder.linear_2",
        "adaln_single.linear": "time_embed.linear",
        **within("transformer_blocks.*.attn1", "transformer_blocks.*.attn1", NORMS),
        **within("transformer_blocks.*.attn2", "transformer_blocks.*.attn2", NORMS),
    }
)
