"""The recipe of LTX-Video's pipelines."""

from typing import Any

from ...pretrained.defaults import FAMILY, Pipeline
from .transformer import FPS, TEXT_LENGTH


@FAMILY.register_function("LTXPipeline")
@FAMILY.register_function("LTXImageToVideoPipeline")
@FAMILY.register_function("LTXConditionPipeline")
def ltx(pipeline: Pipeline) -> dict[str, Any]:
    pipeline.require_known()
    if pipeline.kind == "LTXConditionPipeline":
        pipeline.notify(f"{pipeline.name} is sampled and exported as an LTXPipeline, whose steps are others")
    recipe = pipeline.components(
        "LTXTransformer", "AutoencoderKLLTXVideo", "LTXEmbedder", max_length=TEXT_LENGTH
    )
    vae = pipeline.config("vae")
    halvings = 2 ** sum(vae.get("spatio_temporal_scaling", [3]))
    recipe["model"]["compression"] = [
        vae.get("temporal_compression_ratio") or vae.get("patch_size_t", 1) * halvings,
        vae.get("spatial_compression_ratio") or vae.get("patch_size", 4) * halvings,
    ]
    from_picture = pipeline.kind == "LTXImageToVideoPipeline"
    return recipe | {
        "data": pipeline.clips((704, 512), 608, 121, FPS),
        "diffusion": pipeline.flow(even_steps=True),
        "task": {"type": "diffusion", "guide_scale": 3, "p_first_frame": 1 if from_picture else None},
        "lora": {"targets": ["attn1", "attn2", "ff"]},
    }
