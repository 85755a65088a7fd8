"""The text-to-video transformer of Wan 2.1, through diffusers."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ....utils.errors import UserError
from ....utils.interfaces.components import Diffusion, StockPipeline
from ....utils.registry import MODEL
from ...diffusion.gaussian import GaussianDiffusion
from ...pretrained.diffusers_network import DiffusersNetwork, in_float32, require_widths

TEXT_LENGTH = 512  # the stock pipeline's default


def _caveats(cfg: Mapping[str, Any]) -> Iterator[str]:
    """Wan attends to its padding, and its pipeline keeps the text's length in no config."""
    if (length := cfg["embedder"].get("max_length", TEXT_LENGTH)) != TEXT_LENGTH:
        yield f"Pass max_sequence_length={length} to the pipeline, or it pads texts otherwise"
    if not cfg["embedder"].get("clean_text", True):
        yield "The stock pipeline cleans its prompts, which this run did not (embedder.clean_text)"


@MODEL.register_class()
class WanTransformer(DiffusersNetwork):
    """diffusers' WanTransformer3DModel. The defaults are those of Wan 2.1's 1.3B model.

    Args:
        pretrained: a diffusers folder or hub name, whose own architecture replaces the arguments below.
        depth: the number of blocks.
        num_heads, head_dim: the attention heads. Their product is the model's width.
        ffn_dim: the width within a feed-forward layer.
        keep_schedule: refuse to train pretrained weights with anything but flow matching.
    """

    network_class, subfolder, text_key = "WanTransformer3DModel", "transformer", "text_dim"
    stock_pipeline = StockPipeline(
        "WanPipeline",
        parts={
            "vae": ("AutoencoderKLWan",),
            "text_encoder": ("UMT5EncoderModel", "T5EncoderModel"),
            "scheduler": ("FlowMatchEulerDiscreteScheduler",),
        },
        caveats=_caveats,
    )

    def __init__(
        self,
        in_dim: PositiveInt = 16,
        context_dim: PositiveInt | None = None,
        pretrained: str | None = None,
        depth: PositiveInt = 30,
        num_heads: PositiveInt = 12,
        head_dim: Annotated[int, Field(ge=6, multiple_of=2)] = 128,
        ffn_dim: PositiveInt = 8960,
        keep_schedule: bool = True,
        network_config: dict[str, Any] | None = None,
    ) -> None:
        arguments = {
            "in_channels": in_dim,
            "out_channels": in_dim,
            "text_dim": context_dim or 4096,
            "num_layers": depth,
            "num_attention_heads": num_heads,
            "attention_head_dim": head_dim,
            "ffn_dim": ffn_dim,
        }
        super().__init__(pretrained, network_config, arguments)
        config, source = self.network.config, self.source
        if config.image_dim is not None:
            raise UserError(f"{source}: is an image-to-video model; WanTransformer gives it text alone")
        if config.patch_size[0] != 1:
            raise UserError(f"{source}: has patches of {config.patch_size[0]} frames; only 1 is supported")
        require_widths(source, in_dim, context_dim, config, self.text_key)
        self.spatial_multiple = math.lcm(*config.patch_size[1:])
        for part in self.float32_parts():
            part.forward = partial(in_float32, part)
        self._needs_flow = bool(pretrained) and keep_schedule

    def check_diffusion(self, diffusion: Diffusion) -> None:
        if self._needs_flow and isinstance(diffusion, GaussianDiffusion):
            raise UserError(
                "diffusion.type: Wan's weights were trained with FlowMatching. "
                "To retrain them for another target, set model.keep_schedule=false"
            )

    def repeated_blocks(self) -> list[nn.Module]:
        return list(self.network.blocks)

    def float32_parts(self) -> list[nn.Module]:
        return [self.network.condition_embedder.time_embedder]

    def tokenwise_layers(self) -> list[nn.Module]:
        # Autocast widens the norms of the queries and the keys, which would keep their float32 inputs.
        blocks = self.network.blocks
        return [
            part for b in blocks for part in (b.ffn, b.attn1.norm_q, b.attn1.norm_k, b.attn2.norm_q) if part
        ]

    def denoise(self, x: Tensor, t: Tensor, text: Tensor, mask: Tensor | None) -> Tensor:
        out: Tensor = self.network(x, t, text).sample  # Wan was trained to attend to its padding, as zeros
        return out
