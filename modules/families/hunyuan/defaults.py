"""The recipe of HunyuanVideo's pipeline."""

from typing import Any

from ...pretrained.defaults import FAMILY, Pipeline

SECOND_TEXT = ("text_encoder_2", "tokenizer_2")
TARGETS = ["transformer_blocks.*.attn", "transformer_blocks.*.ff", "ff_context"]


@FAMILY.register_function("HunyuanVideoPipeline")
def hunyuan(pipeline: Pipeline) -> dict[str, Any]:
    pipeline.require_known(SECOND_TEXT)
    is_distilled = pipeline.config("transformer").get("guidance_embeds", True)
    single = [f"single_transformer_blocks.*.{layer}" for layer in ("attn", "proj_mlp", "proj_out")]
    return pipeline.components(
        "HunyuanVideoTransformer", "AutoencoderKLHunyuanVideo", "HunyuanVideoEmbedder"
    ) | {
        "data": pipeline.clips((960, 544), 720, 129, 24),
        "diffusion": pipeline.flow(even_steps=True),
        "task": {"type": "diffusion", "guide_scale": 6, "p_zero": 0 if is_distilled else 0.1},
        "lora": {"targets": [*TARGETS, *single]},
    }
