"""HunyuanVideo's layer names: ComfyUI's, and after the bar Tencent's, which kohya's trainer keeps."""

from ....utils.layer_names import OriginalNames, within

QKV = "attn.to_q + attn.to_k + attn.to_v"
EMBEDDER = {"in_layer | mlp.0 | linear_1": "linear_1", "out_layer | mlp.2 | linear_2": "linear_2"}
SWAPPED = ("norm_out.linear",)

#: What HunyuanVideo 1.5 has too.
COMMON = {
    "img_in.proj": "x_embedder.proj",
    "txt_in.input_embedder": "context_embedder.proj_in",
    **within("txt_in.t_embedder", "context_embedder.time_text_embed.timestep_embedder", EMBEDDER),
    **within("txt_in.c_embedder", "context_embedder.time_text_embed.text_embedder", EMBEDDER),
    **within(
        "txt_in.individual_token_refiner.blocks.*",
        "context_embedder.token_refiner.refiner_blocks.*",
        {
            "norm1": "norm1",
            "self_attn.qkv | self_attn_qkv": QKV,
            "self_attn.proj | self_attn_proj": "attn.to_out.0",
            "norm2": "norm2",
            "mlp.0 | mlp.fc1": "ff.net.0.proj",
            "mlp.2 | mlp.fc2": "ff.net.2",
            "adaLN_modulation.1": "norm_out.linear",
        },
    ),
    **within(
        "double_blocks.*",
        "transformer_blocks.*",
        {
            "img_mod.lin | img_mod.linear": "norm1.linear",
            "img_attn.qkv | img_attn_qkv": QKV,
            "img_attn.norm.query_norm | img_attn_q_norm": "attn.norm_q",
            "img_attn.norm.key_norm | img_attn_k_norm": "attn.norm_k",
            "img_attn.proj | img_attn_proj": "attn.to_out.0",
            "img_mlp.0 | img_mlp.fc1": "ff.net.0.proj",
            "img_mlp.2 | img_mlp.fc2": "ff.net.2",
            "txt_mod.lin | txt_mod.linear": "norm1_context.linear",
            "txt_attn.qkv | txt_attn_qkv": "attn.add_q_proj + attn.add_k_proj + attn.add_v_proj",
            "txt_attn.norm.query_norm | txt_attn_q_norm": "attn.norm_added_q",
            "txt_attn.norm.key_norm | txt_attn_k_norm": "attn.norm_added_k",
            "txt_attn.proj | txt_attn_proj": "attn.to_add_out",
            "txt_mlp.0 | txt_mlp.fc1": "ff_context.net.0.proj",
            "txt_mlp.2 | txt_mlp.fc2": "ff_context.net.2",
        },
    ),
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    "final_layer.linear": "proj_out",
}

NAMES = OriginalNames(
    {
        **COMMON,
        **within("time_in", "time_text_embed.timestep_embedder", EMBEDDER),
        **within("vector_in", "time_text_embed.text_embedder", EMBEDDER),
        **within("guidance_in", "time_text_embed.guidance_embedder", EMBEDDER),
        **within(
            "single_blocks.*",
            "single_transformer_blocks.*",
            {
                "modulation.lin | modulation.linear": "norm.linear",
                "linear1": f"{QKV} + proj_mlp",
                "norm.query_norm | q_norm": "attn.norm_q",
                "norm.key_norm | k_norm": "attn.norm_k",
                "linear2": "proj_out",
            },
        ),
    },
    SWAPPED,
)
