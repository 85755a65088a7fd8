"""The recipe of ModelScope's text-to-video pipeline."""

from typing import Any

from ...pretrained.defaults import FAMILY, Pipeline


@FAMILY.register_function("TextToVideoSDPipeline")
def modelscope(pipeline: Pipeline) -> dict[str, Any]:
    return pipeline.unet_components("ModelScopeUNet") | {
        "data": pipeline.clips((256, 256), 256, 16, 8) | {"aspect_buckets": []},
        "diffusion": pipeline.gaussian(),
        "task": {"type": "diffusion", "guide_scale": 9},
        "lora": {},
    }
