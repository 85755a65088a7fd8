"""The recipe of HunyuanVideo 1.5's pipelines."""

from typing import Any

from ....pretrained.defaults import FAMILY, Pipeline
from ..defaults import SECOND_TEXT, TARGETS

PLAIN_GUIDER = {
    "_class_name": "ClassifierFreeGuidance",
    "use_original_formulation": False,
    "start": 0,
    "stop": 1,
}


@FAMILY.register_function("HunyuanVideo15Pipeline")
@FAMILY.register_function("HunyuanVideo15ImageToVideoPipeline")
def hunyuan15(pipeline: Pipeline) -> dict[str, Any]:
    of_pictures = ["image_encoder", "feature_extractor"] * ("ImageToVideo" in pipeline.kind)
    pipeline.require_known([*SECOND_TEXT, "guider", *of_pictures])
    guider = pipeline.config("guider", "guider_config.json")
    if any(guider.get(key, plain) != plain for key, plain in PLAIN_GUIDER.items()):
        pipeline.notify(f"Samples are made with plain guidance, in place of {pipeline.name}'s guider")
    scale = guider.get("guidance_scale", 6) if guider.get("enabled", True) else 1
    task = {"guide_scale": scale, "guidance_rescale": guider.get("guidance_rescale", 0)}
    is_720p = pipeline.config("transformer").get("target_size", 640) > 640
    names = "HunyuanVideo15Transformer", "AutoencoderKLHunyuanVideo15", "HunyuanVideo15Embedder"
    return pipeline.components(*names) | {
        "data": pipeline.clips((1280, 720), 960, 121, 24)
        if is_720p
        else pipeline.clips((848, 480), 640, 121, 24),
        "diffusion": pipeline.flow(even_steps=True),
        "task": {"type": "diffusion", "p_zero": 0.1 * (scale != 1), **task},
        "lora": {"targets": TARGETS},
    }
