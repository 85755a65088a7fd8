"""From a stored picture to the one a player shows, scaled and cropped."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import Unreadable
from .types import Box, Crop

Pixels = NDArray[np.uint8]

MAX_PIXELS = 16384 * 8192
"""The largest picture that is read: four times 8K video."""


def check_size(width: int, height: int, what: str = "the picture") -> None:
    """Refuse a picture before memory is spent on it."""
    if width * height > MAX_PIXELS:
        raise Unreadable("too large", f"{what} is {width}x{height}; the limit is {MAX_PIXELS:,} pixels")


class Orientation(NamedTuple):
    """One of the eight ways to turn and mirror a picture: transpose first, then reverse the axes."""

    transpose: bool = False
    reverse_x: bool = False
    reverse_y: bool = False

    def turn(self, width: int, height: int) -> tuple[int, int]:
        """A stored size as shown, or the other way round."""
        return (height, width) if self.transpose else (width, height)

    def apply(self, pixels: Pixels) -> Pixels:
        """An upright view of `pixels` [height, width, 3]."""
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: -1 if self.reverse_y else 1, :: -1 if self.reverse_x else 1]


def shown_size(width: int, height: int, aspect: Fraction, orientation: Orientation) -> tuple[int, int]:
    """The size on screen of a picture whose pixels are `aspect` times as wide as high."""
    return orientation.turn(max(1, round(width * aspect)), height)


class Framing:
    """How a picture that is shown at the size `shown` is brought to `size`. Only `box` of it counts."""

    def __init__(
        self,
        shown: tuple[int, int],
        orientation: Orientation,
        size: tuple[int, int],
        crop: Crop,
        box: Box | None = None,
    ) -> None:
        self._shown, self._box = shown, box
        shown = shown if box is None else (box.width, box.height)
        width, height = size
        if crop.mode == "cover":
            scale = max(width / shown[0], height / shown[1])
            width, height = max(width, round(shown[0] * scale)), max(height, round(shown[1] * scale))
        check_size(width, height, "scaled to cover the crop, the picture")
        left, top = round((width - size[0]) * crop.x), round((height - size[1]) * crop.y)
        self.scaled = orientation.turn(width, height)
        """The (width, height) to scale the stored picture's `region` to, before `cut`."""
        self._orientation, self._flip = orientation, crop.flip
        self._window = slice(top, top + size[1]), slice(left, left + size[0])

    def region(self, width: int, height: int) -> Box | None:
        """Where the box lies in a stored picture of this size."""
        if self._box is None:
            return None
        across, down = self._orientation.turn(width, height)
        x, y, wide, high = self._box.scaled(self._shown, (across, down))
        x = across - x - wide if self._orientation.reverse_x else x
        y = down - y - high if self._orientation.reverse_y else y
        return Box(*self._orientation.turn(x, y), *self._orientation.turn(wide, high))

    def cut(self, scaled: Pixels, out: Pixels) -> None:
        """Turn and crop the `scaled` picture into `out` [height, width, 3]."""
        view = self._orientation.apply(scaled)[self._window]
        if self._flip:
            view = view[:, ::-1]
        if view.strides[1] == 3:
            out[...] = view
        else:  # NumPy copies three bytes at a time slowly; whole channels go several times faster.
            for channel in range(3):
                out[..., channel] = view[..., channel]
