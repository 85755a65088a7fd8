"""The transformer of HunyuanVideo, through diffusers."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ....utils.config.schema import FilePath
from ....utils.errors import UserError
from ....utils.interfaces.components import SequenceSplit, StockPipeline
from ....utils.interfaces.conditions import ConditionShape, Given
from ....utils.registry import MODEL
from ...pretrained.video_transformer import EULER, VideoTransformer, even_steps, text_length
from .encoders import TEXT_LENGTH
from .names import NAMES
from .single_block import make_lean
from .split import joint_split

GUIDANCE_SCALE = 1000  # it is embedded as a timestep is
PARTS = {"vae": ("AutoencoderKLHunyuanVideo",), "text_encoder": ("LlamaModel",), "scheduler": EULER}


def _caveats(embeds_guidance: bool, cfg: Mapping[str, Any]) -> Iterator[str]:
    yield from (*text_length(TEXT_LENGTH)(cfg), *even_steps(cfg))
    if not embeds_guidance:
        yield "For the run's guidance, pass true_cfg_scale and a negative_prompt to the pipeline"


@MODEL.register_class()
class HunyuanVideoTransformer(VideoTransformer):
    """diffusers' HunyuanVideoTransformer3DModel. Its guidance is an input, which is 1 in training.

    Args:
        pretrained: a diffusers folder or hub name. Without one, it has the published architecture.
        keep_schedule: refuse to train pretrained weights with anything but flow matching.
        file: the transformer in one file, as ComfyUI loads it. It replaces the weights of `pretrained`.
    """

    network_class, text_key = "HunyuanVideoTransformer3DModel", "text_embed_dim"
    block_lists, patch_embedding = ("transformer_blocks", "single_transformer_blocks"), "x_embedder"
    original_names = NAMES

    def __init__(
        self,
        in_dim: PositiveInt = 16,
        context_dim: PositiveInt = 4096,
        pretrained: str | None = None,
        keep_schedule: bool = True,
        conditions: Mapping[str, ConditionShape] | None = None,
        network_config: dict[str, Any] | None = None,
        file: FilePath | None = None,
    ) -> None:
        arguments = {"in_channels": in_dim, "out_channels": in_dim, self.text_key: context_dim}
        super().__init__(pretrained, network_config, arguments, keep_schedule, file=file)
        if self.network.config.image_condition_type:
            raise UserError(f"{self.source}: is HunyuanVideo's image-to-video model, which is not supported")
        self.fit_to(in_dim, context_dim)
        self.take_conditions(conditions)
        for block in self.network.single_transformer_blocks:
            make_lean(block)
        self.embeds_guidance = self.network.config.guidance_embeds
        caveats = partial(_caveats, self.embeds_guidance)
        self.stock_pipeline = StockPipeline("HunyuanVideoPipeline", PARTS, caveats=caveats)

    def tokenwise_layers(self) -> list[nn.Module]:
        double, single = self.network.transformer_blocks, self.network.single_transformer_blocks
        return [*(block.ff for block in double), *(block.tail for block in single)]

    def sequence_split(self) -> SequenceSplit:
        return joint_split(self.network, self.network.single_transformer_blocks)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor,
        y_mask: Tensor,
        pooled: Tensor,
        guidance: Tensor | None = None,
        conditions: Mapping[str, Given] | None = None,
    ) -> Tensor:
        self.check_inputs(x, y)
        guidance = torch.ones(len(x), device=x.device) if guidance is None else guidance
        with self.conditioned(x, conditions):
            out: Tensor = self.network(x, t, y, y_mask, pooled, guidance * GUIDANCE_SCALE).sample
        return out.clone()  # FSDP warns of outputs that are views
