"""ComfyUI's side of the tiny pipelines, without Cineloom's tables: its tensors, and how it applies a LoRA.

diffusers' own converters take these tensors to its names.
"""

import re

import torch
from safetensors.torch import load_file
from support.pretrained import TEXT_DIM

D = 24


def linear(name, rows, *columns):
    return {f"{name}.weight": (rows, *columns), f"{name}.bias": (rows,)}


def mlp(first, second, *widths):
    return linear(first, widths[1], widths[0]) | linear(second, widths[2], widths[1])


def projector(name):
    norms = linear(f"{name}.proj.0", 16) | linear(f"{name}.proj.4", D)
    return norms | mlp(f"{name}.proj.1", f"{name}.proj.3", 16, 16, D)


def wan(picture):
    shapes = linear("patch_embedding", D, 12 if picture else 4, 1, 2, 2) | linear("head.head", 16, D)
    shapes |= mlp("text_embedding.0", "text_embedding.2", TEXT_DIM, D, D)
    shapes |= mlp("time_embedding.0", "time_embedding.2", 32, D, D) | linear("time_projection.1", 6 * D, D)
    shapes |= {"head.modulation": (1, 2, D)} | (projector("img_emb") if picture else {})
    for block in ("blocks.0", "blocks.1"):
        shapes |= mlp(f"{block}.ffn.0", f"{block}.ffn.2", D, 32, D) | linear(f"{block}.norm3", D)
        shapes[f"{block}.modulation"] = 1, 6, D
        for kind, further in (("self_attn", []), ("cross_attn", ["k_img", "v_img"] * picture)):
            for name in (*"qkvo", *further):
                shapes |= linear(f"{block}.{kind}.{name}", D, D)
            shapes |= {f"{block}.{kind}.norm_{name}.weight": (D,) for name in (*"qk", *further[:1])}
    return shapes


def ltx():
    time = "adaln_single.emb.timestep_embedder"
    shapes = linear("patchify_proj", D, 4) | linear("proj_out", 4, D) | {"scale_shift_table": (2, D)}
    shapes |= mlp(f"{time}.linear_1", f"{time}.linear_2", 256, D, D) | linear("adaln_single.linear", 6 * D, D)
    shapes |= mlp("caption_projection.linear_1", "caption_projection.linear_2", TEXT_DIM, D, D)
    for block in ("transformer_blocks.0", "transformer_blocks.1"):
        shapes |= mlp(f"{block}.ff.net.0.proj", f"{block}.ff.net.2", D, 4 * D, D)
        shapes[f"{block}.scale_shift_table"] = 6, D
        for kind in ("attn1", "attn2"):
            for name in ("to_q", "to_k", "to_v", "to_out.0"):
                shapes |= linear(f"{block}.{kind}.{name}", D, D)
            shapes |= {f"{block}.{kind}.{name}_norm.weight": (D,) for name in "qk"}
    return shapes


def hunyuan(newer):
    def norms(name):
        return {f"{name}.norm.{kind}_norm.weight": (12,) for kind in ("query", "key")}

    side, refiner = 1 if newer else 2, "txt_in.individual_token_refiner.blocks.0"
    shapes = linear("img_in.proj", D, 9 if newer else 4, 1, side, side)
    shapes |= linear("final_layer.linear", 4 * side**2, D) | linear(
        "final_layer.adaLN_modulation.1", 2 * D, D
    )
    shapes |= linear("txt_in.input_embedder", D, TEXT_DIM) | linear(f"{refiner}.adaLN_modulation.1", 2 * D, D)
    shapes |= linear(f"{refiner}.self_attn.qkv", 3 * D, D) | linear(f"{refiner}.self_attn.proj", D, D)
    shapes |= linear(f"{refiner}.norm1", D) | linear(f"{refiner}.norm2", D)
    shapes |= mlp(f"{refiner}.mlp.0", f"{refiner}.mlp.2", D, 4 * D, D)
    embedders = {"time_in": 256, "txt_in.t_embedder": 256, "txt_in.c_embedder": TEXT_DIM}
    for name, width in (embedders | ({} if newer else {"vector_in": 8, "guidance_in": 256})).items():
        shapes |= mlp(f"{name}.in_layer", f"{name}.out_layer", width, D, D)
    for stream in (f"double_blocks.{n}.{kind}" for n in range(1 + newer) for kind in ("img", "txt")):
        shapes |= linear(f"{stream}_mod.lin", 6 * D, D) | mlp(
            f"{stream}_mlp.0", f"{stream}_mlp.2", D, 2 * D, D
        )
        shapes |= linear(f"{stream}_attn.qkv", 3 * D, D) | linear(f"{stream}_attn.proj", D, D)
        shapes |= norms(f"{stream}_attn")
    if newer:
        shapes |= linear("byt5_in.layernorm", 8) | mlp("byt5_in.fc1", "byt5_in.fc2", 8, 2048, 2048)
        shapes |= linear("byt5_in.fc3", D, 2048) | projector("vision_in")
        return shapes | {"cond_type_embedding.weight": (3, D)}
    shapes |= linear("single_blocks.0.linear1", 5 * D, D) | linear("single_blocks.0.linear2", D, 3 * D)
    return shapes | linear("single_blocks.0.modulation.lin", 3 * D, D) | norms("single_blocks.0")


SHAPES = {
    "wan21": wan(False),
    "wan22": wan(False),
    "wan21_picture": wan(True),
    "ltx": ltx(),
    "hunyuan": hunyuan(False),
    "hunyuan15": hunyuan(True),
}
TENCENT = {
    r"c_embedder\.in_layer": "c_embedder.linear_1",
    r"c_embedder\.out_layer": "c_embedder.linear_2",
    r"mlp\.0": "mlp.fc1",
    r"mlp\.2": "mlp.fc2",
    r"(?<!vector_in)\.in_layer": ".mlp.0",
    r"(?<!vector_in)\.out_layer": ".mlp.2",
    r"\.lin\.": ".linear.",
    r"norm\.(q|k)(uery|ey)_norm": r"\1_norm",
    r"_attn\.": "_attn_",
}
NEWER = {  # as in diffusers' conversion script for HunyuanVideo 1.5, which is no part of the package
    r"^time_text_embed": "time_embed",
    "byt5_in.layernorm": "context_embedder_2.norm",
    "byt5_in.net.0.proj": "context_embedder_2.linear_1",
    "byt5_in.net.2": "context_embedder_2.linear_2",
    "byt5_in.fc3": "context_embedder_2.linear_3",
    "vision_in.proj.0": "image_embedder.norm_in",
    "vision_in.proj.1": "image_embedder.linear_1",
    "vision_in.proj.3": "image_embedder.linear_2",
    "vision_in.proj.4": "image_embedder.norm_out",
    "cond_type_embedding": "cond_type_embed",
}


def renamed(state, rules):
    for pattern, replacement in rules.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def random_state(variant, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) / 9 for name, shape in SHAPES[variant].items()}


def to_diffusers(variant, state):
    from diffusers.loaders import single_file_utils as converters

    if variant.startswith("wan"):
        return converters.convert_wan_transformer_to_diffusers(dict(state))
    if variant == "ltx":
        return converters.convert_ltx_transformer_checkpoint_to_diffusers(dict(state))
    state = renamed(state, TENCENT)
    for name in [name for name in state if ".linear1." in name]:  # the converter knows only a width of 3072
        *qkv, rest = state[name].split([D, D, D, 2 * D])
        state[name] = torch.cat([*(part for part in qkv for _ in range(3072 // D)), rest])
    state = converters.convert_hunyuan_video_transformer_to_diffusers(state)
    state = {name: t[:D] if len(t) == 3072 else t for name, t in state.items()}
    return renamed(state, NEWER) if variant == "hunyuan15" else state


def weight_changes(variant, file):
    """What ComfyUI adds to the weights, under diffusers' names. It must have a use for every key."""
    lora, changes = load_file(file), {}
    for name, shape in SHAPES[variant].items():
        layer = name.removesuffix(".weight")
        for key in (f"diffusion_model.{layer}", f"lora_unet_{layer.replace('.', '_')}"):
            for down, up in (("lora_down", "lora_up"), ("lora_A", "lora_B")):
                if f"{key}.{up}.weight" in lora:
                    first, second = lora.pop(f"{key}.{down}.weight"), lora.pop(f"{key}.{up}.weight")
                    scale = lora.pop(f"{key}.alpha").item() / len(first) if f"{key}.alpha" in lora else 1
                    changes[name] = scale * (second.flatten(1) @ first.flatten(1)).reshape(shape)
    assert not lora, f"lora key not loaded: {list(lora)}"
    return to_diffusers(variant, {name: torch.zeros(s) for name, s in SHAPES[variant].items()} | changes)


def random_lora(variant, key, pattern="blocks", rank=3, alpha=1.5, seed=0):
    """For the layers that match, each under `key(its name)`."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in SHAPES[variant].items():
        if len(shape) == 2 and name.endswith(".weight") and re.search(pattern, name):
            layer = key(name.removesuffix(".weight"))
            tensors[f"{layer}.lora_down.weight"] = torch.randn(rank, shape[1], generator=generator) / 4
            tensors[f"{layer}.lora_up.weight"] = torch.randn(shape[0], rank, generator=generator) / 4
            tensors[f"{layer}.alpha"] = torch.tensor(alpha)
    return tensors
