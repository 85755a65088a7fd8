"""Loss masks: whether one suits its sample, its frames for a window, and its place in a batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ....utils.errors import Unreadable, Unusable
from ....utils.media.types import MediaFile, MediaInfo

WHITE = 255
SHAPE_TOLERANCE = 0.02  # of a side, for a mask that was scaled to whole pixels


@contextmanager
def blaming(mask: MediaFile) -> Iterator[None]:
    """Whatever is wrong with a mask makes its sample a bad row, with the mask's name in the reason."""
    try:
        yield
    except Unusable as error:
        raise Unreadable("bad mask", f"{mask}: {error}") from None


def require_suited(mask: MediaInfo, sample: MediaInfo) -> None:
    """It judges the whole files, so that no verdict depends on the window."""
    scale = (mask.width + mask.height) / (sample.width + sample.height)
    if abs(mask.width - sample.width * scale) > max(1, SHAPE_TOLERANCE / 2 * min(mask.width, mask.height)):
        sizes = f"it is {mask.width}x{mask.height}, and its sample {sample.width}x{sample.height}"
        raise Unreadable("other proportions", sizes)
    if not (mask.duration and sample.duration):
        return
    slack = 0.5 / sample.fps  # containers round their durations
    if mask.duration < sample.duration - slack:
        raise Unreadable("too short", f"it lasts {mask.duration:.4g} s, and its clip {sample.duration:.4g} s")
    has_each_frame = round(mask.duration * mask.fps) == round(sample.duration * sample.fps)
    if has_each_frame and mask.duration > sample.duration + 2 * slack:
        rates = f"it has its clip's frames at {mask.fps:.4g} fps, not {sample.fps:.4g}"
        raise Unreadable("other frame rate", rates)


def brightness(frames: Tensor) -> Tensor:
    """uint8 `[frames, height, width]` from RGB."""
    red, green, blue = frames.unbind(-1)
    return ((red.short() + green + blue) // 3).byte()


def collate_masked(collate: Callable[[list[Any]], Any], samples: Sequence[Mapping[str, Any]]) -> Any:
    """`collate` for all else, with a `loss_mask` for every sample if any has one."""
    masks = [sample.get("loss_mask") for sample in samples]
    if not (given := [mask for mask in masks if mask is not None]):
        return collate(list(samples))
    batch = collate([{key: s[key] for key in s if key != "loss_mask"} for s in samples])
    longest = max(given, key=len)
    white = torch.tensor(WHITE, dtype=torch.uint8)
    return batch | {"loss_mask": torch.stack([(white if m is None else m).expand_as(longest) for m in masks])}
