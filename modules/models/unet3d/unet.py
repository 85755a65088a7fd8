"""The 3D UNet of ModelScope's text-to-video model (Wang et al. 2023) and of VGen."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ....utils.errors import NoCounterpart, UserError
from ....utils.interfaces.components import StockPipeline
from ....utils.interfaces.conditions import ConditionShape, Given
from ....utils.registry import MODEL
from ....utils.vgen.names import from_vgen, to_vgen
from ...diffusion.schedulers import SCHEDULER_CLASSES
from ...pretrained.hub import library_class
from ..denoiser import DropoutRate, VideoDenoiser
from ..layers.basic import ZeroConv2d, ZeroLinear, masked_mean, sinusoidal_features
from . import diffusers_format
from .attention import SpatialTransformer, TemporalTransformer
from .layers import NORM_GROUPS, ResBlock, norm_conv, regroup, to_frames, upsample

STEM = "input_blocks.0.0.weight"


@MODEL.register_class("UNetSD_T2VBase")
@MODEL.register_class()
class UNet3D(VideoDenoiser):
    """Stable Diffusion's UNet with temporal convolutions and attention. The defaults give 1.4B parameters.

    Args:
        in_dim, out_dim: channels of the input and of the prediction; by default they are equal.
        context_dim: width of the text embedding.
        dim, dim_mult: level `i` has `dim * dim_mult[i]` channels, at `1 / 2**i` of the input's size.
        num_res_blocks: residual blocks per level on the way down; the way up has one more.
        attn_scales: the sizes, as shares of the input's, whose levels have transformers.
        head_dim: width of every attention head.
        num_heads: heads of the first temporal transformer; the others have `channels / head_dim`.
        temporal_attention: whether there are temporal transformers.
        use_fps_condition: also condition on the frame rate.
        dropout: inside the residual blocks.
        y_dim: accepted because VGen's configs have it; unused there too.
        concat_dim: further input channels, which get zeros. The weights of VideoLCM and TF-T2V have 8.
        pooled_text: add the caption's mean embedding to the timestep's, so that it steers every block.
            Through cross-attention alone, a caption gains control slowly. The layer starts at zero, so
            weights that lack it load, and give what they gave. VGen and diffusers have no place for it.
    """

    stock_pipeline = StockPipeline(
        "TextToVideoSDPipeline",
        parts={"vae": ("AutoencoderKL",), "text_encoder": ("CLIPTextModel",), "scheduler": SCHEDULER_CLASSES},
    )

    def __init__(
        self,
        in_dim: PositiveInt = 4,
        out_dim: PositiveInt | None = None,
        context_dim: PositiveInt = 1024,
        dim: PositiveInt = 320,
        dim_mult: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1, 2, 4, 4),
        num_res_blocks: PositiveInt = 2,
        attn_scales: tuple[PositiveFloat, ...] = (1.0, 0.5, 0.25),
        head_dim: PositiveInt = 64,
        num_heads: PositiveInt = 8,
        temporal_attention: bool = True,
        use_fps_condition: bool = False,
        dropout: DropoutRate = 0.1,
        y_dim: PositiveInt | None = None,
        conditions: Mapping[str, ConditionShape] | None = None,
        concat_dim: NonNegativeInt = 0,
        pooled_text: bool = False,
    ) -> None:
        super().__init__(in_dim, context_dim, spatial_multiple=2 ** (len(dim_mult) - 1))
        if dim % NORM_GROUPS:
            raise UserError(f"model.dim: should be a multiple of the {NORM_GROUPS} norm groups, got {dim}")
        attention_levels = levels_of(attn_scales)
        self.dim, self.dim_mult, self.out_dim = dim, dim_mult, out_dim or in_dim
        self.head_dim, self.num_heads, self.temporal_attention = head_dim, num_heads, temporal_attention
        has_attention = tuple(level in attention_levels for level in range(len(dim_mult)))
        self.outline = diffusers_format.Outline(has_attention, num_res_blocks)
        time_dim = 4 * dim

        def transformers(channels: int) -> list[nn.Module]:
            if channels % head_dim:
                raise UserError(
                    f"model.head_dim: should divide a level's {channels} channels, got {head_dim}"
                )
            layers: list[nn.Module] = [SpatialTransformer(channels, head_dim, context_dim)]
            if temporal_attention:
                layers.append(TemporalTransformer(channels, head_dim, channels))
            return layers

        def res_block(in_channels: int, channels: int) -> ResBlock:
            return ResBlock(in_channels, channels, time_dim, dropout)

        def stage(level: int, in_channels: int, channels: int) -> Stage:
            residual = res_block(in_channels, channels)
            return Stage(residual, *(transformers(channels) if level in attention_levels else []))

        self.time_embed = scalar_mlp(dim, nn.Linear(time_dim, time_dim))
        self.fps_embed = scalar_mlp(dim, ZeroLinear(time_dim, time_dim)) if use_fps_condition else None
        self.pooled_text_embed = ZeroLinear(context_dim, time_dim) if pooled_text else None

        self.concat_dim = concat_dim
        stem = Stage(nn.Conv2d(in_dim + concat_dim, dim, 3, padding=1))
        if temporal_attention:
            stem.append(TemporalTransformer(dim, head_dim, num_heads * head_dim))
        self.input_blocks = nn.ModuleList([stem])
        skips = [dim]  # the channels of each input block's output
        for level, mult in enumerate(dim_mult):
            if level > 0:
                halve = nn.Conv2d(skips[-1], skips[-1], 3, stride=2, padding=1)
                self.input_blocks.append(Stage(OrderedDict(downsample=halve)))
                skips.append(skips[-1])
            for _ in range(num_res_blocks):
                self.input_blocks.append(stage(level, skips[-1], dim * mult))
                skips.append(dim * mult)

        width = skips[-1]
        self.middle_block = Stage(res_block(width, width), *transformers(width), res_block(width, width))

        self.output_blocks = nn.ModuleList()
        for level, mult in reversed(list(enumerate(dim_mult))):
            for _ in range(num_res_blocks + 1):
                block = stage(level, width + skips.pop(), dim * mult)
                self.output_blocks.append(block)
                width = dim * mult
            if level > 0:
                block.append(upsample(width))
        self.out = norm_conv(ZeroConv2d(width, self.out_dim, 3, padding=1))
        self.add_conditions(conditions, (1, 1, 1), dim, time_dim)
        self.optional_parts = [*self.optional_parts, *["pooled_text_embed"] * pooled_text]

    def repeated_blocks(self) -> list[nn.Module]:
        return [*self.input_blocks, self.middle_block, *self.output_blocks]

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor | None = None,
        fps: Tensor | None = None,
        y_mask: Tensor | None = None,
        conditions: Mapping[str, Given] | None = None,
    ) -> Tensor:
        self.check_inputs(x, y)
        time = self.time_embed(sinusoidal_features(t, self.dim).to(x.dtype))
        if self.fps_embed is not None and fps is not None:
            time = time + self.fps_embed(sinusoidal_features(fps, self.dim).to(x.dtype))
        text, text_mask = self.text_or_blank(x, y, y_mask)
        if self.pooled_text_embed is not None:
            time = time + self.pooled_text_embed(F.layer_norm(masked_mean(text, text_mask), text.shape[2:]))
        maps = None
        if conditions:
            maps, time = self.conditions(conditions, x.new_zeros(len(x), *x.shape[2:], self.dim), time)
        context = (F.silu(time), text, text_mask)

        if self.concat_dim:
            x = torch.cat([x, x.new_zeros(len(x), self.concat_dim, *x.shape[2:])], dim=1)
        h = regroup(x.permute(0, 2, 3, 4, 1).contiguous(), -1, *x.shape[3:])
        skips: list[Tensor] = []
        for block in self.input_blocks:
            h = block(h, *context)
            if maps is not None and not skips:
                h = h + to_frames(maps, like=h).to(h.dtype)
            skips.append(h)
        h = self.middle_block(h, *context)
        for block in self.output_blocks:
            h = block(torch.cat([h, skips.pop()], dim=1), *context)
        out: Tensor = rearrange(self.out(h), "(b t) c h w -> b c t h w", b=len(x))
        return out.clone(memory_format=torch.contiguous_format)  # FSDP warns of outputs that are views

    def rename_foreign(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A state dict from VGen or diffusers under our names. One of ours comes back unchanged."""
        if diffusers_format.is_diffusers_state(state):
            diffusers_format.require_heads(state, self.head_dim)
            return diffusers_format.from_diffusers_state(state)
        return from_vgen(state)

    rename_to_vgen = staticmethod(to_vgen)

    def require_as_in(self, counterpart: str, *further: tuple[str, object, object]) -> None:
        """Refuse what another code's UNet lacks.

        Each of `further` is an argument's name, its value here and the counterpart's.
        """
        for name, found, needed in (*further, ("pooled_text", self.pooled_text_embed is not None, False)):
            if found != needed:
                raise NoCounterpart(
                    f"model.{name}: {counterpart} has only {str(needed).lower()}, "
                    f"and this model has {str(found).lower()}. Export it in the native format, "
                    f"or train with model.{name}={str(needed).lower()}"
                )

    def to_diffusers(self) -> dict[str, Any]:
        """A UNet3DConditionModel that shares this model's tensors."""
        self.require_as_in(
            "diffusers' UNet3DConditionModel",
            ("use_fps_condition", self.fps_embed is not None, False),
            ("temporal_attention", self.temporal_attention, True),
            ("num_heads", self.num_heads, diffusers_format.FIRST_HEADS),
            ("dim_mult[0]", self.dim_mult[0], 1),
        )
        kinds = ["CrossAttn" * has_attention for has_attention in self.outline.attention]
        with torch.device("meta"):
            network = library_class("diffusers", "UNet3DConditionModel")(
                in_channels=self.in_dim,
                out_channels=self.out_dim,
                cross_attention_dim=self.context_dim,
                block_out_channels=[self.dim * mult for mult in self.dim_mult],
                down_block_types=[f"{kind}DownBlock3D" for kind in kinds],
                up_block_types=[f"{kind}UpBlock3D" for kind in reversed(kinds)],
                layers_per_block=self.outline.depth,
                attention_head_dim=self.head_dim,
            )
        state = self.state_dict()
        state[STEM] = state[STEM][:, : self.in_dim].contiguous()  # the other channels meet only zeros
        network.load_state_dict(diffusers_format.to_diffusers_state(state, self.outline), assign=True)
        return {"unet": network.eval()}


class Stage(nn.Sequential):
    """Layers in a row, each given what it takes of the time and the text."""

    def forward(  # type: ignore[override]
        self, x: Tensor, time: Tensor, text: Tensor, text_mask: Tensor | None
    ) -> Tensor:
        for layer in self:
            match layer:
                case ResBlock():
                    x = layer(x, time)
                case SpatialTransformer():
                    x = layer(x, text, text_mask)
                case TemporalTransformer():
                    x = layer(x, batch=len(time))
                case _:
                    x = layer(x)
        return x


def scalar_mlp(dim: int, last: nn.Linear) -> nn.Sequential:
    """Embeds the `dim` sinusoidal features of a timestep or a frame rate."""
    return nn.Sequential(nn.Linear(dim, last.in_features), nn.SiLU(), last)


def levels_of(scales: tuple[float, ...]) -> set[int]:
    """The levels, counted from 0, that work at these shares of the input's size."""
    levels = [-math.log2(scale) for scale in scales]
    if not all(level >= 0 and level.is_integer() for level in levels):
        raise UserError(f"model.attn_scales: should be among 1, 0.5, 0.25 and so on, got {list(scales)}")
    return set(map(int, levels))
