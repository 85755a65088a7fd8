"""The plan of `finetune` for each open model at its published size: estimates, from configs alone."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speed.wan_configs import TRANSFORMERS, UMT5, VAE

from .commands import cineloom

Parts = dict[str, Any]  # a part's config, or a value of `model_index.json`

EULER = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 7}


def _sizes(kind: str, width: int, inner: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    names = "model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(names, (kind, width, inner, layers, heads), strict=True)) | more


def _wan(size: str, picture: bool = False, boundary: float | None = None, **changes: Any) -> Parts:
    transformer = {"_class_name": "WanTransformer3DModel"} | TRANSFORMERS[size] | changes
    transformer |= {"in_channels": 36} if picture else {}
    parts = {
        "_class_name": "WanImageToVideoPipeline" if picture else "WanPipeline",
        "transformer": transformer,
        "vae": {"_class_name": "AutoencoderKLWan"} | VAE,
        "text_encoder": {"model_type": "umt5"} | UMT5,
        "scheduler": {"_class_name": "UniPCMultistepScheduler", "use_flow_sigmas": True, "flow_shift": 3},
    }
    return parts | ({"transformer_2": transformer, "boundary_ratio": boundary} if boundary else {})


def _wan_5b() -> Parts:
    parts = _wan("1.3B", num_attention_heads=24, ffn_dim=14336, in_channels=48, out_channels=48)
    parts["vae"] |= {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
    parts["vae"] |= {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    parts["vae"] |= {"latents_mean": [0] * 48, "latents_std": [1] * 48}
    return parts | {"expand_timesteps": True}


def _ltx(**changes: Any) -> Parts:
    return {
        "_class_name": "LTXPipeline",
        "transformer": {"_class_name": "LTXVideoTransformer3DModel", **changes},
        "vae": {"_class_name": "AutoencoderKLLTXVideo"},
        "text_encoder": UMT5 | {"model_type": "t5", "vocab_size": 32128},
        "scheduler": EULER,
    }


HUNYUAN = {
    "_class_name": "HunyuanVideoPipeline",
    "transformer": {"_class_name": "HunyuanVideoTransformer3DModel"},
    "vae": {"_class_name": "AutoencoderKLHunyuanVideo"},
    "text_encoder": _sizes("llama", 4096, 14336, 32, 32, num_key_value_heads=8, vocab_size=128320),
    "text_encoder_2": _sizes("clip_text_model", 768, 3072, 12, 12),
    "scheduler": EULER,
}
HUNYUAN_15 = {
    "_class_name": "HunyuanVideo15Pipeline",
    "transformer": {"_class_name": "HunyuanVideo15Transformer3DModel", "task_type": "t2v"},
    "vae": {"_class_name": "AutoencoderKLHunyuanVideo15"},
    "text_encoder": _sizes("qwen2_5_vl_text", 3584, 18944, 28, 28, num_key_value_heads=4, vocab_size=152064),
    "text_encoder_2": UMT5
    | {"model_type": "t5", "d_model": 1472, "d_ff": 3584, "num_layers": 12, "num_heads": 6}
    | {"vocab_size": 1510},
    "scheduler": EULER,
    "guider": {"_class_name": "ClassifierFreeGuidance", "guidance_scale": 6},
}
PIPELINES = {
    "Wan 2.1 1.3B": _wan("1.3B"),
    "Wan 2.1 14B": _wan("14B"),
    "Wan 2.1 14B, picture": _wan("14B", True, image_dim=1280, added_kv_proj_dim=5120)
    | {"image_encoder": _sizes("clip_vision_model", 1280, 5120, 32, 16, patch_size=14)},
    "Wan 2.2 A14B": _wan("14B", boundary=0.875),
    "Wan 2.2 A14B, picture": _wan("14B", True, 0.9),
    "Wan 2.2 5B": _wan_5b(),
    "LTX-Video 2B": _ltx(),
    "LTX-Video 13B": _ltx(num_layers=48, attention_head_dim=128, cross_attention_dim=4096),
    "HunyuanVideo": HUNYUAN,
    "HunyuanVideo 1.5": HUNYUAN_15,
    "HunyuanVideo 1.5, picture": HUNYUAN_15
    | {"_class_name": "HunyuanVideo15ImageToVideoPipeline"}
    | {"image_encoder": _sizes("siglip_vision_model", 1152, 4304, 27, 16, image_size=384, patch_size=14)},
}


def write_configs(folder: Path, parts: Parts) -> Path:
    index = {"tokenizer": ["transformers", "AutoTokenizer"]}
    for name, value in parts.items():
        index[name] = ["library", "class"] if isinstance(value, dict) else value
        if isinstance(value, dict):
            (folder / name).mkdir(parents=True)
            file = f"{name}_config.json" if name in ("scheduler", "guider") else "config.json"
            (folder / name / file).write_text(json.dumps(value))
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def table(folder: Path, memory_gb: float) -> Iterator[list[str]]:
    yield ["Model", "Parameters", "Device GB", "Host GB", "Savings"]
    for name, parts in PIPELINES.items():
        source = f"model.pretrained={write_configs(folder / name.replace(',', ''), parts)}"
        plan = cineloom("train", "--cfg", "finetune", source, f"train.memory_gb={memory_gb}", "--dry-run")
        base = plan.number(r"parameters: (\d+)") - plan.number(r"trained by LoRA: (\d+)")
        device, host = plan.number(r"peak +([\d.]+) GB"), plan.number(r"([\d.]+) GB on the host")
        savings = re.findall(r"train\.(\w+=\w+)", plan.out.rpartition("Memory estimate")[2])
        yield [name, f"{base:,.0f}", f"{device:.1f}", f"{host:.1f}", " ".join(savings)]
