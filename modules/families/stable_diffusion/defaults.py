"""The recipe of Stable Diffusion's pipeline."""

from typing import Any

from ...pretrained.defaults import FAMILY, Pipeline


@FAMILY.register_function("StableDiffusionPipeline")
def stable_diffusion(pipeline: Pipeline) -> dict[str, Any]:
    compression = 2 ** (len(pipeline.config("vae")["block_out_channels"]) - 1)
    side = (pipeline.config("unet").get("sample_size") or 64) * compression
    return pipeline.unet_components("UNet2D") | {
        "data": {"resolution": [side, side], "frame_lens": [1]},
        "diffusion": pipeline.gaussian(),
        "task": {"type": "diffusion", "guide_scale": 7.5},
        "lora": {},
    }
