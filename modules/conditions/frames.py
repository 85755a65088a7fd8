"""Conditions that give a part of the clip itself: image to video, inpainting and extension."""

import random

import torch
from torch import Tensor

from ...utils.devices import to_device
from ...utils.errors import UserError
from ...utils.interfaces.conditions import Condition
from ...utils.interfaces.data import Bucket
from ...utils.registry import CONDITION
from ..pixels import to_pixels
from . import files


@CONDITION.register_class("first_frame")
class FirstFrame(Condition):
    """The clip starts with a given picture. It is read from the latents, so the cache serves it."""

    on_latents = True
    min_frames = 2

    def __init__(self, latent_channels: int) -> None:
        self.channels = 2 * latent_channels + 1

    def __call__(self, latents: Tensor) -> Tensor:
        """Every frame sees the picture. The first sees it twice, and a mark."""
        picture = latents[:, :, :1].expand_as(latents)
        mark = torch.zeros_like(latents[:, :1])
        mark[:, :, 0] = 1
        return torch.cat([picture, picture * mark, mark], dim=1)

    def read(self, file: files.File, bucket: Bucket) -> Tensor:
        return files.read_still(file, bucket).expand(bucket.frames, -1, -1, -1)


@CONDITION.register_class("masked_video")
class MaskedVideo(Condition):
    """Part of the clip is given. Training hides a box, all but a box, a box that moves, or the later frames.

    Sampling continues the file from its last frames. With `masked_video.mask`, a picture or a video, it
    repaints the file where that is white.
    """

    channels = 4  # the visible pixels, and where they are

    def __call__(self, pixels: Tensor) -> Tensor:
        visible = torch.stack([_random_mask(*pixels.shape[2:]) for _ in pixels])
        return _showing(pixels, to_device(visible, pixels.device))

    def from_file(self, file: files.File, bucket: Bucket, mask: files.File | None = None) -> Tensor:
        if mask is not None:
            visible = files.read_whole(mask, bucket).float().mean(dim=-1) < 127.5
            if visible.all() or not visible.any():
                found = "nothing" if visible.all() else "everything (what is transparent counts as white)"
                raise UserError(
                    f"the mask should be white where to repaint and black elsewhere, and marks {found}"
                )
            return _showing(to_pixels(files.read_whole(file, bucket)[None]), visible[None])
        if bucket.frames == 1:
            raise UserError("a single frame cannot be continued; give a mask")
        length = files.length(file, bucket)
        known = min(length, bucket.frames // 2)
        clip = torch.zeros(bucket.frames, bucket.height, bucket.width, 3, dtype=torch.uint8)
        clip[:known] = files.read(file, bucket, known, first=length - known)
        visible = (torch.arange(bucket.frames) < known).view(1, -1, 1, 1).expand(1, *clip.shape[:3])
        return _showing(to_pixels(clip[None]), visible)


def _showing(pixels: Tensor, visible: Tensor) -> Tensor:
    return torch.cat([pixels * visible[:, None], visible[:, None]], dim=1)


def _random_mask(frames: int, height: int, width: int) -> Tensor:
    """bool `[frames, height, width]`, true where the clip shows."""
    kind = random.choice(["box", "border", *["moving box", "end", "end"] * (frames > 1)])
    visible = torch.ones(frames, height, width, dtype=torch.bool)
    if kind == "end":
        visible[random.randint(1, frames // 2) :] = False
        return visible
    rows, columns = (max(1, round(side * random.uniform(0.25, 0.75))) for side in (height, width))
    start, end = ((random.randint(0, height - rows), random.randint(0, width - columns)) for _ in range(2))
    for frame, shown in enumerate(visible):
        way = frame / (frames - 1) if kind == "moving box" else 0
        top, left = (round(a + way * (b - a)) for a, b in zip(start, end, strict=True))
        shown[top : top + rows, left : left + columns] = False
    return ~visible if kind == "border" else visible
