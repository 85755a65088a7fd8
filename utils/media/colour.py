"""Brings HDR, wide primaries and ICC profiles to the colours of an ordinary screen (BT.709, sRGB)."""

import io
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from .picture import Pixels

Light = NDArray[Any]

# The codes of ITU-T H.273, which FFmpeg, HEIF and AVIF share.
_SRGB, _PQ, _HLG = 13, 16, 18
_UNSPECIFIED, _BT709, _BT2020 = 2, 1, 9
_D65 = 0.3127, 0.3290
_P3 = (0.680, 0.320), (0.265, 0.690), (0.150, 0.060)
_PRIMARIES = {
    _BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    _BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    11: _P3,  # The cinema's. Its white counts as the screen's, as it does for an eye that has adapted.
    12: _P3,
}
_WHITE_NITS = 203  # HDR's reference white (ITU-R BT.2408), which is 1 in the light below.
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2
_SCREEN_GAMMA = 2.4  # ITU-R BT.1886
_KNEE = 0.7  # Light up to here is kept. All above it is squeezed into what is left.
_STEPS = 4095
_SAME_LEVELS = 2  # The many sRGB profiles differ by this much.


class ColourMap:
    """Turns RGB of one transfer function and one set of primaries into 8-bit BT.709."""

    def __init__(self, transfer: int, primaries: int) -> None:
        self._transfer = transfer
        self._light = _to_light(np.linspace(0, 1, 65536), transfer).astype(np.float32)
        self._matrix = np.linalg.solve(_to_xyz(_BT709), _to_xyz(primaries)).astype(np.float32)
        # Indexed by the square root of light, so that the shadows have enough steps.
        edges = _to_light((np.arange(255) + 0.5) / 255, _SRGB if transfer == _SRGB else _BT709)
        self._levels = np.searchsorted(edges, np.linspace(0, 1, _STEPS + 1) ** 2).astype(np.uint8)

    def apply(self, planes: Sequence[NDArray[np.uint16]]) -> Pixels:
        """[height, width, 3] from 16-bit red, green and blue, each [height, width]."""
        height, width = planes[0].shape
        out = np.empty((height, width, 3), np.uint8)
        rows = max(1, 16384 // width)  # so that the steps work within the processor's cache
        for top in range(0, height, rows):
            light = np.stack([self._light.take(plane[top : top + rows]).ravel() for plane in planes])
            for channel, levels in enumerate(self._mapped(light)):
                out[top : top + rows, :, channel] = levels.reshape(-1, width)
        return out

    def _mapped(self, light: Light) -> Pixels:
        """Both are [3, pixels]."""
        light = np.stack([_weighted(row, light) for row in self._matrix])
        if self._transfer in (_PQ, _HLG):  # One gain for the three channels keeps the hue.
            peak = np.maximum(light.max(axis=0), _KNEE)
            light *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
        steps = np.sqrt(light.clip(0, 1, out=light), out=light) * _STEPS + 0.5
        return np.asarray(self._levels.take(steps.astype(np.intp)))


@cache
def colour_map(transfer: int, primaries: int) -> ColourMap | None:
    """None for ordinary colours, which stay as they are."""
    if transfer in (_PQ, _HLG):
        return ColourMap(transfer, _BT2020 if primaries == _UNSPECIFIED else primaries)
    return ColourMap(transfer, primaries) if primaries != _BT709 and primaries in _PRIMARIES else None


def _weighted(weights: Light, light: Light) -> Light:
    """Not a matrix product, whose rounding would depend on the machine's BLAS."""
    return np.asarray(weights[0] * light[0] + weights[1] * light[1] + weights[2] * light[2])


def _to_light(signal: Light, transfer: int) -> Light:
    """What a screen emits. PQ and HLG are those of ITU-R BT.2100, with HLG's gamma on each channel."""
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 299 / 16 * power)
        return np.asarray(ratio ** (8192 / 1305) * 10000 / _WHITE_NITS)
    if transfer == _HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, upper)
        return np.asarray(scene**_HLG_GAMMA * _HLG_PEAK_NITS / _WHITE_NITS)
    if transfer == _SRGB:
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return signal**_SCREEN_GAMMA


def _to_xyz(primaries: int) -> Light:
    points = (*_PRIMARIES.get(primaries, _PRIMARIES[_BT709]), _D65)
    *columns, white = (np.array([x, y, 1 - x - y]) / y for x, y in points)
    matrix = np.stack(columns, axis=1)
    return np.asarray(matrix * np.linalg.solve(matrix, white))


@lru_cache(maxsize=16)
def profile_map(profile: bytes, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    """What brings an "RGB", "L" or "CMYK" picture with this ICC profile to sRGB.

    None if it is sRGB already, or if the profile is broken or for another mode: viewers then show the
    picture as it is stored.
    """
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            ImageCms.Intent.RELATIVE_COLORIMETRIC,
            ImageCms.Flags.BLACKPOINTCOMPENSATION | (ImageCms.Flags.NOOPTIMIZE if mode == "L" else 0),
        )
    except (ImageCms.PyCMSError, OSError):
        return None
    if mode == "L":  # Unoptimised, it is exact but slow, so it fills a table.
        table = np.asarray(transform.apply(Image.frombytes("L", (256, 1), bytes(range(256)))))[0, :, 1]
        if np.abs(table - np.arange(256)).max() <= _SAME_LEVELS:
            return None
        return lambda picture: picture.point(table.tolist() * len(picture.getbands()))
    if mode == "RGB":
        # Near zero, a channel shows the slightest difference in the primaries, so the colours are not pure.
        colours = [*product(range(64, 256, 47), repeat=3), *((grey,) * 3 for grey in range(256))]
        chart = np.array([colours], np.uint8)
        if np.abs(np.asarray(transform.apply(Image.fromarray(chart)), int) - chart).max() <= _SAME_LEVELS:
            return None
    return transform.apply
