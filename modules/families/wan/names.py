"""Wan's own layer names, which ComfyUI keeps."""

from ....utils.layer_names import OriginalNames, within

ATTENTION = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_k_img": "norm_added_k",
}

NAMES = OriginalNames(
    {
        "time_embedding.0": "condition_embedder.time_embedder.linear_1",
        "time_embedding.2": "condition_embedder.time_embedder.linear_2",
        "time_projection.1": "condition_embedder.time_proj",
        "text_embedding.0": "condition_embedder.text_embedder.linear_1",
        "text_embedding.2": "condition_embedder.text_embedder.linear_2",
        **within(
            "img_emb.proj",
            "condition_embedder.image_embedder",
            {"0": "norm1", "1": "ff.net.0.proj", "3": "ff.net.2", "4": "norm2"},
        ),
        **within("blocks.*.self_attn", "blocks.*.attn1", ATTENTION),
        **within("blocks.*.cross_attn", "blocks.*.attn2", ATTENTION),
        "blocks.*.norm3": "blocks.*.norm2",  # the one before the cross-attention; the other has no weights
        "blocks.*.ffn.0": "blocks.*.ffn.net.0.proj",
        "blocks.*.ffn.2": "blocks.*.ffn.net.2",
        "blocks.*.modulation": "blocks.*.scale_shift_table",
        "head.modulation": "scale_shift_table",
        "head.head": "proj_out",
    }
)
