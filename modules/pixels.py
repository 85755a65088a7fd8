"""Between frames as files hold them and as models take them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..utils.errors import Mismatch, UserError
from ..utils.finite import note_unless
from ..utils.interfaces.components import AutoEncoder, Denoiser
from ..utils.interfaces.data import Bucket, Shortened


def to_pixels(frames: Tensor) -> Tensor:
    """uint8 `[batch, frames, height, width, 3]` to float `[batch, 3, frames, height, width]` in [-1, 1]."""
    return frames.permute(0, 4, 1, 2, 3).float() / 127.5 - 1


def to_frames(pixels: Tensor, as_float: bool = False) -> Tensor:
    """The inverse of `to_pixels`, on the CPU. `as_float` gives values from 0 to 1, not rounded."""
    note_unless(pixels.isfinite(), "pixels")
    levels = ((pixels.float().nan_to_num() + 1) * 127.5).clamp(0, 255).permute(0, 2, 3, 4, 1)
    return (levels / 255 if as_float else levels.round().byte()).cpu()


class NoAutoEncoder(AutoEncoder):
    """Stands in where a model works on the pixels themselves."""

    def encode(self, pixels: Tensor) -> Tensor:
        return pixels

    def decode(self, latents: Tensor) -> Tensor:
        return latents


def latent_shape(auto_encoder: AutoEncoder, bucket: Bucket) -> tuple[int, int, int, int]:
    """Channels, frames, height and width."""
    frames = 1 + (bucket.frames - 1) // auto_encoder.temporal_compression
    height, width = (side // auto_encoder.spatial_compression for side in (bucket.height, bucket.width))
    return auto_encoder.latent_channels, frames, height, width


def check_shape(
    auto_encoder: AutoEncoder, model: Denoiser | None, bucket: Bucket, size_key: str, frames_key: str
) -> None:
    """Refuse a clip shape that the autoencoder or the model cannot take. The keys are for the message."""
    multiple, most = (1, None) if model is None else (model.spatial_multiple, model.max_frames)
    compression = auto_encoder.spatial_compression
    step = compression * multiple
    if bucket.width % step or bucket.height % step:
        causes = [f"the autoencoder shrinks each side {compression} times"] * (compression > 1)
        causes += [f"{type(model).__name__} takes multiples of {multiple}"] * (multiple > 1)
        width, height = (max(step, round(side / step) * step) for side in (bucket.width, bucket.height))
        raise Mismatch(
            f"{size_key}: {bucket.width}x{bucket.height} does not fit, since {' and '.join(causes)}. "
            f"Both sides must be multiples of {step}, such as {width}x{height}"
        )
    if most and bucket.frames > most:
        raise UserError(f"{frames_key}: {type(model).__name__} takes at most {most}, got {bucket.frames}")
    if (bucket.frames - 1) % (step := auto_encoder.temporal_compression):
        raise UserError(f"{frames_key}: the autoencoder takes {step}k+1 frames, which {bucket.frames} is not")


def check_buckets(auto_encoder: AutoEncoder, model: Denoiser | None, buckets: Sequence[Bucket]) -> None:
    for bucket in buckets:
        is_main_size = (bucket.width, bucket.height) == (buckets[0].width, buckets[0].height)
        size_key = "data.resolution" if is_main_size else "data.aspect_buckets"
        frames_key = "data.shorter_frame_lens" if isinstance(bucket, Shortened) else "data.frame_lens"
        check_shape(auto_encoder, model, bucket, size_key, frames_key)


def pad_to_multiple(items: Tensor, multiple: int) -> Tensor:
    """Repeat the last item until their number is a multiple."""
    return torch.cat([items, items[-1:].expand(-len(items) % multiple, *items.shape[1:])])
