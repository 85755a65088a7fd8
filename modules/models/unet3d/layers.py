"""The convolutional layers of the 3D UNet.

All take `[batch * frames, channels, height, width]`. With channels last in memory, a clip is also an image
of `frames x pixels` and a sequence of tokens, so on the CPU no layer has to copy its input. CUDA's group norm
takes channels first alone, so there a norm copies an input of another layout, and gives channels first.
"""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.basic import ZeroConv2d, ZeroInit

NORM_GROUPS = 32


def to_tokens(x: Tensor) -> Tensor:
    """`[n, channels, height, width]` viewed as `[n, height * width, channels]`."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def regroup(x: Tensor, *shape: int) -> Tensor:
    """View any `[..., channels]` as `[n, channels, height, width]`, where `shape` is `n, height, width`."""
    return x.reshape(*shape, x.shape[-1]).permute(0, 3, 1, 2)


def to_clips(x: Tensor, batch: int) -> Tensor:
    """Frames viewed as `[batch, channels, frames, height * width]`."""
    return regroup(to_tokens(x), batch, len(x) // batch, -1)


def to_frames(tokens: Tensor, like: Tensor) -> Tensor:
    """Any `[..., channels]` viewed as frames with the count and size of `like`."""
    return regroup(tokens, len(like), *like.shape[2:])


class GroupNorm(nn.GroupNorm):
    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__(NORM_GROUPS, channels, eps)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and torch.is_autocast_enabled("cuda"):
            # One copy, where autocast would make one in float32 and the norm another with channels first.
            x = x.to(torch.float32, memory_format=torch.contiguous_format)
        # F.group_norm refuses a lone 1x1 frame with one channel per group, though a batch of two passes.
        return torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class TemporalConv(nn.Conv3d):
    """A (3, 1, 1) convolution, applied to `[batch, channels, frames, pixels]` as a 2D one."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, (3, 1, 1), padding=(1, 0, 0))

    def forward(self, clips: Tensor) -> Tensor:
        if clips.shape[2] == 1:  # the outer taps would meet only padding
            return F.conv2d(clips, self.weight[:, :, 1], self.bias)
        return F.conv2d(clips, self.weight.squeeze(-1), self.bias, padding=(1, 0))


class ZeroTemporalConv(ZeroInit, TemporalConv): ...


def norm_conv(conv: nn.Conv2d | nn.Conv3d, dropout: float = 0.0) -> nn.Sequential:
    """Group norm, SiLU, dropout and a convolution."""
    norm = GroupNorm(conv.in_channels)
    return nn.Sequential(OrderedDict(norm=norm, silu=nn.SiLU(), dropout=nn.Dropout(dropout), conv=conv))


class ResBlock(nn.Module):
    """A residual block within each frame, then a residual run of four convolutions across frames."""

    def __init__(self, in_channels: int, channels: int, time_dim: int, dropout: float) -> None:
        super().__init__()
        self.first = norm_conv(nn.Conv2d(in_channels, channels, 3, padding=1))
        self.time_proj = nn.Linear(time_dim, channels)
        self.second = norm_conv(ZeroConv2d(channels, channels, 3, padding=1), dropout)
        self.skip = nn.Identity() if in_channels == channels else nn.Conv2d(in_channels, channels, 1)
        self.temporal_convs = nn.Sequential(
            norm_conv(TemporalConv(channels)),
            norm_conv(TemporalConv(channels), dropout),
            norm_conv(TemporalConv(channels), dropout),
            norm_conv(ZeroTemporalConv(channels), dropout),
        )

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        """`time` is `[batch, time_dim]`."""
        batch = len(time)
        shift = self.time_proj(time).repeat_interleave(len(x) // batch, dim=0)
        x = self.skip(x) + self.second(self.first(x) + shift[:, :, None, None])
        clips = self.temporal_convs(to_clips(x, batch))  # so their group norms span all frames
        out: Tensor = x + to_frames(to_tokens(clips), like=x)
        return out


def upsample(channels: int) -> nn.Sequential:
    conv = nn.Conv2d(channels, channels, 3, padding=1)
    return nn.Sequential(OrderedDict(nearest=nn.Upsample(scale_factor=2.0), conv=conv))
