"""I3D (Carreira and Zisserman 2017), whose Kinetics-400 logits are FVD's features (Unterthiner et al. 2018).

The tensors have the names that the usual PyTorch conversion of the weights gives them.
"""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.errors import UserError
from ...utils.weights import match_state, read_state, state_digest
from ..pretrained.vision import cover

SIDE, CLASSES = 224, 400
# Each block's channels: the pointwise branch; two branches that narrow, then convolve; the pooled branch.
BLOCKS = {
    "3b": (64, 96, 128, 16, 32, 32),
    "3c": (128, 128, 192, 32, 96, 64),
    "4b": (192, 96, 208, 16, 48, 64),
    "4c": (160, 112, 224, 24, 64, 64),
    "4d": (128, 128, 256, 24, 64, 64),
    "4e": (112, 144, 288, 32, 64, 64),
    "4f": (256, 160, 320, 32, 128, 128),
    "5b": (256, 160, 320, 32, 128, 128),
    "5c": (384, 192, 384, 48, 128, 128),
}
POOL_BEFORE = {"3b": ((1, 3, 3), (1, 2, 2)), "4b": ((3, 3, 3), (2, 2, 2)), "5b": ((2, 2, 2), (2, 2, 2))}


def _padded(x: Tensor, kernel: Sequence[int], stride: Sequence[int]) -> Tensor:
    """TensorFlow's SAME padding, which puts an odd one at the end."""
    totals = [max(0, k - (size % s or s)) for size, k, s in zip(x.shape[2:], kernel, stride, strict=True)]
    return F.pad(x, [side for total in reversed(totals) for side in (total // 2, total - total // 2)])


def _pooled(x: Tensor, kernel: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    return F.max_pool3d(_padded(x, kernel, stride), kernel, stride)


class _Unit(nn.Module):
    def __init__(self, in_channels: int, channels: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv3d = nn.Conv3d(in_channels, channels, kernel, stride, bias=False)
        self.bn = nn.BatchNorm3d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn(self.conv3d(_padded(x, self.conv3d.kernel_size, self.conv3d.stride))))


class _Mixed(nn.Module):
    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.b0, self.b1a, self.b2a, self.b3b = (_Unit(in_channels, widths[i]) for i in (0, 1, 3, 5))
        self.b1b, self.b2b = _Unit(widths[1], widths[2], 3), _Unit(widths[3], widths[4], 3)
        self.channels = widths[0] + widths[2] + widths[4] + widths[5]

    def forward(self, x: Tensor) -> Tensor:
        pooled = _pooled(x, (3, 3, 3), (1, 1, 1))
        return torch.cat([self.b0(x), self.b1b(self.b1a(x)), self.b2b(self.b2a(x)), self.b3b(pooled)], dim=1)


class I3dNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.Conv3d_1a_7x7 = _Unit(3, 64, 7, stride=2)
        self.Conv3d_2b_1x1, self.Conv3d_2c_3x3 = _Unit(64, 64), _Unit(64, 192, 3)
        channels = 192
        for name, widths in BLOCKS.items():
            self.add_module(f"Mixed_{name}", block := _Mixed(channels, widths))
            channels = block.channels
        self.logits = nn.ModuleDict({"conv3d": nn.Conv3d(channels, CLASSES, 1)})

    def forward(self, x: Tensor) -> Tensor:
        """`[batch, 3, frames, 224, 224]` in [-1, 1] to `[batch, 400]`."""
        x = self.Conv3d_2c_3x3(self.Conv3d_2b_1x1(_pooled(self.Conv3d_1a_7x7(x), (1, 3, 3), (1, 2, 2))))
        for name in BLOCKS:
            x = _pooled(x, *POOL_BEFORE[name]) if name in POOL_BEFORE else x
            x = self.get_submodule(f"Mixed_{name}")(x)
        logits: Tensor = self.logits["conv3d"](F.avg_pool3d(x, (2, 7, 7), stride=1))
        return logits.mean(dim=(2, 3, 4))


class I3d(nn.Module):
    MIN_FRAMES = 9  # time is halved three times, and the last pooling needs two steps of it
    preprocessing = f"bilinear scaling to cover {SIDE}x{SIDE}, centre crop, values from -1 to 1"

    def __init__(self, weights: Path) -> None:
        super().__init__()
        source = f"eval.metrics.frechet.i3d: {weights}"
        if zipfile.is_zipfile(weights):
            with zipfile.ZipFile(weights) as archive:
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    raise UserError(
                        f"{source} is TorchScript, which runs code when it loads. "
                        "Give the plain weights, i3d_pretrained_400.pt"
                    )
        self.network = I3dNetwork().eval()
        counters = {n: t for n, t in self.network.state_dict().items() if n.endswith("num_batches_tracked")}
        self.network.load_state_dict(match_state(self.network, read_state(weights) | counters, source))
        self.name = f"I3D, {weights.name}, weights {state_digest(self.network)[:12]}"

    def forward(self, clips: Tensor) -> Tensor:
        sized = (cover(clip.transpose(0, 1), SIDE, SIDE, "bilinear").transpose(0, 1) for clip in clips)
        return torch.cat([self.network(clip[None]) for clip in sized])
