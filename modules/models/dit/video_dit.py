"""A diffusion transformer (Peebles and Xie 2023) over 3D patches, with cross-attention to text."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ....utils.errors import UserError
from ....utils.interfaces.components import SequenceSplit, Tokens
from ....utils.interfaces.conditions import ConditionShape, Given
from ....utils.registry import MODEL
from ..denoiser import DropoutRate, VideoDenoiser, parts_of
from ..layers.basic import Patch, XavierLinear, ZeroLinear, masked_mean, sinusoidal_features, to_patches
from ..layers.positions import MIN_HEAD_DIM, RotaryTable, absolute_table
from .layers import NormedAttention, TextEncoder, mlp

SCALAR_FEATURES = 256  # sinusoids that describe a timestep or a frame rate


@MODEL.register_class()
class VideoDiT(VideoDenoiser):
    """A video transformer for latents or pixels, at any resolution and frame count.

    Args:
        in_dim, out_dim: channels of the input and of the prediction; by default they are equal.
        context_dim: width of the text embedding.
        dim, depth, num_heads, mlp_ratio: the transformer's size.
        patch_size: frames, height and width of one token.
        position_base: the slowest position frequency is about one radian in this many tokens.
        absolute_positions: add fixed sinusoids to the rotary positions. In near-pure noise, where layout
            and motion are decided, relative positions hardly tell a token where it is. Without them
            a model learns motion far more slowly, but is less tied to the sizes it was trained on.
        use_fps_condition: also condition on the frame rate.
        dropout: on the output of each attention and feed-forward layer.
        vocab_size, text_depth: with a tokenizer as the embedder, the model has a text encoder of its own,
            `context_dim` wide and `text_depth` deep, and `y` holds token ids `[batch, length, 1]`.
        pad: also take a height and width that are no multiples of the patch's, by repeating the edge.
    """

    def __init__(
        self,
        in_dim: PositiveInt = 4,
        out_dim: PositiveInt | None = None,
        context_dim: PositiveInt = 1024,
        dim: PositiveInt = 768,
        depth: PositiveInt = 12,
        num_heads: PositiveInt = 12,
        mlp_ratio: PositiveFloat = 4.0,
        patch_size: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 2, 2),
        position_base: PositiveFloat = 100.0,
        absolute_positions: bool = True,
        use_fps_condition: bool = False,
        dropout: DropoutRate = 0.0,
        vocab_size: PositiveInt | None = None,
        text_depth: NonNegativeInt = 6,
        conditions: Mapping[str, ConditionShape] | None = None,
        pad: bool = False,
    ) -> None:
        super().__init__(in_dim, context_dim, spatial_multiple=1 if pad else math.lcm(*patch_size[1:]))
        if dim % (2 * num_heads) or dim < MIN_HEAD_DIM * num_heads:
            raise UserError(
                f"model.num_heads: should split model.dim ({dim}) into heads of an even width "
                f"of at least {MIN_HEAD_DIM}, got {num_heads}"
            )
        self.patch_size = patch_size
        self.num_heads, self.head_dim = num_heads, dim // num_heads
        self.position_base = position_base
        self.absolute_positions = absolute_positions
        self.rotary = RotaryTable(self.head_dim, position_base)

        self.text_encoder = None
        if vocab_size is not None:
            if context_dim % self.head_dim:
                raise UserError(f"model.context_dim: should be a multiple of a head's width, {self.head_dim}")
            self.text_encoder = TextEncoder(vocab_size, context_dim, text_depth, self.head_dim)
        self.patch_embed = XavierLinear(in_dim * math.prod(patch_size), dim)
        self.time_embed = mlp(SCALAR_FEATURES, dim, dim)
        self.fps_embed = mlp(SCALAR_FEATURES, dim, dim) if use_fps_condition else None
        self.text_norm = nn.LayerNorm(context_dim)
        self.text_embed = mlp(context_dim, dim, dim)
        self.pooled_text_embed = XavierLinear(dim, dim)
        self.add_conditions(conditions, patch_size, dim, dim)
        self.blocks = nn.ModuleList(
            DiTBlock(dim, self.head_dim, math.ceil(dim * mlp_ratio), dropout) for _ in range(depth)
        )
        self.out_modulation = ZeroLinear(dim, 2 * dim)
        self.out = ZeroLinear(dim, (out_dim or in_dim) * math.prod(patch_size))

    def repeated_blocks(self) -> list[nn.Module]:
        return [*(self.text_encoder.blocks if self.text_encoder else ()), *self.blocks]

    def tokenwise_layers(self) -> list[nn.Module]:
        return parts_of(self.blocks, "feed_forward")

    def sequence_split(self) -> SequenceSplit:
        on_clip = (
            "self_attention",
            "cross_attention.to_q",
            "cross_attention.to_out",
            "feed_forward",
            "dropout",
        )
        return SequenceSplit(
            self.num_heads,
            cut=[Tokens(self.blocks[0], "x"), Tokens(self.rotary)],
            join=[Tokens(self.out)],
            attention=parts_of(self.blocks, "self_attention"),
            layers=[*parts_of(self.blocks, *on_clip), self.out],
        )

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor | None = None,
        fps: Tensor | None = None,
        y_mask: Tensor | None = None,
        conditions: Mapping[str, Given] | None = None,
    ) -> Tensor:
        if self.text_encoder is not None and y is not None:
            y = self.text_encoder(y, y_mask)
        self.check_inputs(x, y)
        y, y_mask = self.text_or_blank(x, y, y_mask)
        text = self.text_embed(self.text_norm(y))

        # Pooled text steers every block from the first update, long before cross-attention has formed.
        condition = self.pooled_text_embed(masked_mean(text, y_mask))
        condition = condition + self.time_embed(sinusoidal_features(t, SCALAR_FEATURES).to(x.dtype))
        if self.fps_embed is not None and fps is not None:
            condition = condition + self.fps_embed(sinusoidal_features(fps, SCALAR_FEATURES).to(x.dtype))

        patches = to_patches(x, self.patch_size)
        grid = (patches.shape[1], patches.shape[2], patches.shape[3])
        # Under autocast the residual stream keeps the input's precision; only the branches are narrowed.
        tokens, condition = self.conditions(
            conditions or {}, self.patch_embed(patches).to(x.dtype), condition
        )
        tokens, condition = tokens.flatten(1, 3), F.silu(condition)[:, None]
        if self.absolute_positions:
            tokens = tokens + absolute_table(grid, tokens.shape[-1], self.position_base, x.device).to(x.dtype)
        rotary = self.rotary(grid, x.device)
        for block in self.blocks:
            tokens = block(tokens, condition, rotary, text, y_mask)

        shift, scale = self.out_modulation(condition).chunk(2, dim=-1)
        patches = self.out(adaptive_norm(tokens, shift, scale)).unflatten(1, grid)
        out = from_patches(patches, self.patch_size)[:, :, : x.shape[2], : x.shape[3], : x.shape[4]]
        return out.clone(memory_format=torch.contiguous_format)  # FSDP warns of outputs that are views


class DiTBlock(nn.Module):
    """Self-attention, cross-attention and a feed-forward layer, each behind a gate that starts at zero."""

    def __init__(self, dim: int, head_dim: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.modulation = ZeroLinear(dim, 7 * dim)
        self.self_attention = NormedAttention(dim, head_dim)
        self.cross_norm = nn.LayerNorm(dim)
        self.cross_attention = NormedAttention(dim, head_dim)
        self.feed_forward = mlp(dim, hidden_dim, dim)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, condition: Tensor, rotary: Tensor, text: Tensor, text_mask: Tensor | None
    ) -> Tensor:
        """`x` is `[batch, tokens, dim]`, `condition` `[batch, 1, dim]` and `text` `[batch, length, dim]`."""
        shift, scale, gate, cross_gate, ff_shift, ff_scale, ff_gate = self.modulation(condition).chunk(7, -1)

        h = adaptive_norm(x, shift, scale)
        x = torch.addcmul(x, gate, self.dropout(self.self_attention(h, h, rotary=rotary)))
        h = self.cross_norm(x)
        x = torch.addcmul(x, cross_gate, self.dropout(self.cross_attention(h, text, key_mask=text_mask)))
        h = adaptive_norm(x, ff_shift, ff_scale)
        return torch.addcmul(x, ff_gate, self.dropout(self.feed_forward(h)))


def adaptive_norm(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Layer norm of `[batch, tokens, dim]` whose gain and bias, `[batch, 1, dim]`, depend on the sample."""
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale.to(x.dtype))


def from_patches(patches: Tensor, patch_size: Patch) -> Tensor:
    pt, ph, pw = patch_size
    return rearrange(patches, "b t h w (c pt ph pw) -> b c (t pt) (h ph) (w pw)", pt=pt, ph=ph, pw=pw)
