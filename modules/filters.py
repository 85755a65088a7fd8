"""Classic picture filters on batches, in torch, so that they run on the device and need no weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

COARSEST_SIDE = 16  # of the flow's pyramid
WINDOW_PASSES = 2  # of a 5x5 box, which together come near a Gaussian window
FLATNESS = 1e-4  # squared gradients below this say nothing about motion, so the flow there stays as it is


def gradients(images: Tensor) -> tuple[Tensor, Tensor]:
    """Sobel's change per pixel along x and along y, of `[n, channels, height, width]`."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    dx, dy = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    return (
        (dx[..., :-2, :] + 2 * dx[..., 1:-1, :] + dx[..., 2:, :]) / 8,
        (dy[..., :-2] + 2 * dy[..., 1:-1] + dy[..., 2:]) / 8,
    )


def optical_flow(clips: Tensor) -> Tensor:
    """How far each pixel moves until the next frame, right and down, in pixels.

    `[batch, 3, frames, height, width]` in [-1, 1] to `[batch, 2, frames - 1, height, width]`, by the method
    of Lucas and Kanade (1981) on a pyramid.
    """
    with torch.autocast(clips.device.type, enabled=False):
        frames = clips.float().transpose(1, 2)
        pyramid = [torch.cat([frames[:, :-1], frames[:, 1:]], dim=2).flatten(0, 1)]
        while min(pyramid[-1].shape[2:]) >= 2 * COARSEST_SIDE:
            pyramid.append(F.avg_pool2d(pyramid[-1], 2))
        flow = torch.zeros_like(pyramid[-1][:, :2])
        for level, pair in enumerate(reversed(pyramid)):
            if level:
                flow = 2 * F.interpolate(flow, pair.shape[2:], mode="bilinear")
            for _ in range(1 if level else 2):
                flow = _refined(flow, *pair.chunk(2, dim=1))
        return flow.reshape(len(clips), -1, *flow.shape[1:]).transpose(1, 2)


def _refined(flow: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The flow that best explains each window, with the brightness linearised around `flow`."""
    moved = _warped(second, flow)
    dx, dy = gradients((first + moved) / 2)
    change = dx * flow[:, :1] + dy * flow[:, 1:] - (moved - first)
    sums = torch.stack(
        [product.mean(dim=1) for product in (dx * dx, dx * dy, dy * dy, dx * change, dy * change)], 1
    )
    for _ in range(WINDOW_PASSES):
        sums = _box(sums)
    xx, xy, yy, xc, yc = sums.unbind(1)
    xx, yy, xc, yc = xx + FLATNESS, yy + FLATNESS, xc + FLATNESS * flow[:, 0], yc + FLATNESS * flow[:, 1]
    return torch.stack([yy * xc - xy * yc, xx * yc - xy * xc], dim=1) / (xx * yy - xy * xy)[:, None]


def _box(images: Tensor) -> Tensor:
    channels = images.shape[1]
    return F.conv2d(images, images.new_full((channels, 1, 5, 5), 1 / 25), padding=2, groups=channels)


def _warped(images: Tensor, flow: Tensor) -> Tensor:
    height, width = images.shape[2:]
    x = (2 * (torch.arange(width, device=flow.device) + flow[:, 0]) + 1) / width - 1
    y = (2 * (torch.arange(height, device=flow.device)[:, None] + flow[:, 1]) + 1) / height - 1
    return F.grid_sample(images, torch.stack([x, y], dim=-1), padding_mode="border", align_corners=False)
