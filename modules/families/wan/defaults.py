"""The recipes of Wan's pipelines."""

from typing import Any

from ...pretrained.defaults import FAMILY, Pipeline
from .transformer import TEXT_LENGTH


@FAMILY.register_function("WanPipeline")
@FAMILY.register_function("WanImageToVideoPipeline")
def wan(pipeline: Pipeline) -> dict[str, Any]:
    has_clip = bool(pipeline.config("transformer").get("image_dim"))
    # Wan 2.2's pipelines may name a preprocessor that nothing uses.
    pipeline.require_known(["transformer_2", "image_processor", *["image_encoder"] * has_clip])
    from_picture, flow = pipeline.kind == "WanImageToVideoPipeline", pipeline.flow()
    if "transformer_2" in pipeline.parts and not isinstance(flow["shift"], list):
        flow |= {"shift": 5 if from_picture else 12, "sample_shift": flow["shift"]}  # as Wan trained them
    is_5b = pipeline.index.get("expand_timesteps")
    text = {"max_length": TEXT_LENGTH, "clean_text": True}
    return pipeline.components(
        "WanTransformer", "AutoencoderKLWan" + "WithCLIP" * has_clip, "T5Embedder", **text
    ) | {
        "data": pipeline.clips((1280, 704), 960, 121, 24)
        if is_5b
        else pipeline.clips((832, 480), 624, 81, 16),
        "diffusion": flow,
        "task": {"type": "diffusion", "guide_scale": 5}
        | ({"p_first_frame": 1} if is_5b and from_picture else {}),
        "lora": {"targets": ["attn1", "attn2", "ffn"]},
    }
