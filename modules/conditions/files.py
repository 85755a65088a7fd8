"""Reads what a user gives for a condition: a picture, a video, or their pixels."""

import os

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ...utils.errors import Unreadable, UserError
from ...utils.interfaces.data import Bucket
from ...utils.media.read import probe, read_clip
from ...utils.media.types import Crop, MediaFile

#: A path or a URL, or uint8 `[height, width, 3]` or `[frames, height, width, 3]`.
File = str | os.PathLike[str] | np.ndarray


class Stretched(Bucket):
    """The bucket of a model whose clips were stretched to their size, and not cropped."""


def length(file: File, bucket: Bucket) -> int:
    """Its frames at the bucket's rate."""
    if isinstance(file, np.ndarray):
        return len(_frames(file))
    if not isinstance(file, str | os.PathLike):
        raise UserError(f"should be a path or a NumPy array, got {type(file).__name__}")
    try:
        return probe(MediaFile(os.fspath(file)).connected()).windows(1, bucket.fps)
    except Unreadable as error:
        raise UserError(f"{file}: {error}") from error


def read(file: File, bucket: Bucket, frames: int, first: int = 0) -> Tensor:
    """uint8 `[frames, height, width, 3]`, framed as training frames its clips."""
    size, stretch = (bucket.width, bucket.height), isinstance(bucket, Stretched)
    if not isinstance(file, np.ndarray):
        crop = Crop("stretch" if stretch else "cover")
        return torch.from_numpy(read_clip(file, frames, bucket.fps, first / bucket.fps, size, crop=crop))
    fit = Image.Image.resize if stretch else ImageOps.fit
    chosen = map(Image.fromarray, _frames(file)[first : first + frames])
    return torch.from_numpy(np.array([fit(frame, size, Image.Resampling.BILINEAR) for frame in chosen]))


def read_whole(file: File, bucket: Bucket, least: int = 1) -> Tensor:
    """All of the bucket's frames. A picture holds still, where `least` allows a single frame."""
    found = length(file, bucket)
    if found == 1 and least == 1:
        return read(file, bucket, 1).expand(bucket.frames, -1, -1, -1)
    if found < bucket.frames:
        has = "is one picture" if found == 1 else f"has {found} frames at {bucket.fps:g} fps"
        name = "the array" if isinstance(file, np.ndarray) else file
        raise UserError(f"{name} {has}, and the clip to sample has {bucket.frames} frames")
    return read(file, bucket, bucket.frames)


def read_still(file: File, bucket: Bucket) -> Tensor:
    """A picture, or a video's first frame, as a clip of one frame."""
    return read(file, bucket, min(1, length(file, bucket)))


def _frames(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8 or pixels.ndim not in (3, 4) or pixels.shape[-1] != 3 or not pixels.size:
        raise UserError(
            f"should be uint8 [frames, height, width, 3], got {pixels.dtype} {list(pixels.shape)}"
        )
    return pixels.reshape(-1, *pixels.shape[-3:])
