"""Still images, read with Pillow."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import Unreadable, Unusable
from .picture import MAX_PIXELS, Framing, Orientation, Pixels, check_size
from .spans import find_span
from .structure import check_complete
from .types import Crop, Excerpt, MediaInfo

_SIGNATURES = {
    "JPEG": (0, (b"\xff\xd8\xff",)),
    "PNG": (0, (b"\x89PNG",)),
    "WEBP": (8, (b"WEBP",)),
    "AVIF": (4, (b"ftypavif", b"ftypavis")),
    "TIFF": (0, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
    "BMP": (0, (b"BM",)),
}
_EXIF_ORIENTATIONS = {
    2: Orientation(reverse_x=True),
    3: Orientation(reverse_x=True, reverse_y=True),
    4: Orientation(reverse_y=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, reverse_x=True),
    7: Orientation(transpose=True, reverse_x=True, reverse_y=True),
    8: Orientation(transpose=True, reverse_y=True),
}
# What Pillow's parsers raise on bad bytes.
_PARSE_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    RuntimeError,
    TypeError,
    IndexError,
    struct.error,
)


def is_image(head: bytes) -> bool:
    """Whether a file that begins so is a still image."""
    if head.startswith(b"BM"):  # Text can begin so too, but has no zero where the header's length goes.
        return head[15:16] == b"\0"
    return any(head.startswith(marks, at) for at, marks in _SIGNATURES.values())


def probe_image(source: BinaryIO) -> MediaInfo:
    """The size of an image as shown. All of its data is decoded, a JPEG's at an eighth of the size."""
    with _open(source) as (image, orientation):
        width, height = orientation.turn(*image.size)
        image.draft(None, (1, 1))
        image.load()
    return MediaInfo(width, height, 0.0, 0.0)


def read_image(source: BinaryIO, size: tuple[int, int] | None, crop: Crop, excerpt: Excerpt | None) -> Pixels:
    """An image as a clip [1, height, width, 3]."""
    with _open(source) as (image, orientation):
        shown = orientation.turn(*image.size)
        span = find_span(excerpt, MediaInfo(*shown, 0.0, 0.0))
        width, height = size or (span.info.width, span.info.height)
        clip = np.empty((1, height, width, 3), np.uint8)
        paint_image(image, Framing(shown, orientation, (width, height), crop, span.box), clip[0])
    return clip


def paint_image(image: Image.Image, framing: Framing, out: Pixels) -> None:
    """Fill `out` [height, width, 3]."""
    stored = image.size
    region = framing.region(*stored)
    wide, high = stored if region is None else region[2:]
    # A large JPEG decodes much faster at a fraction of its size. Twice the target keeps it sharp.
    least = 2 * framing.scaled[0] * stored[0] // wide, 2 * framing.scaled[1] * stored[1] // high
    draft = image.draft(None, least)
    picture, extent = to_rgb(image), draft[1] if draft else None
    if region is not None:
        fraction = round(stored[0] / extent[2]) if extent else 1
        x, y, wide, high = region.scaled((fraction * image.width, fraction * image.height), image.size)
        picture, extent = picture.crop((x, y, x + wide, y + high)), None
    framing.cut(np.asarray(picture.resize(framing.scaled, Image.Resampling.BILINEAR, extent)), out)


def to_rgb(image: Image.Image) -> Image.Image:
    """Any mode as 8-bit RGB, with white behind what is transparent."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
        values = np.asarray(image)
        levels = np.nan_to_num(values) * 255.0 if image.mode == "F" else values / 257
        if isinstance(clear := image.info.get("transparency"), int):
            levels[values == clear] = 255
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _open(source: BinaryIO) -> Iterator[tuple[Image.Image, Orientation]]:
    check_complete(source)
    source.seek(0)
    Image.init()
    formats = [name for name in _SIGNATURES if name in Image.OPEN]
    try:
        # Pillow warns of odd metadata, which is ignored, and of large sizes, which have a limit here.
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=formats) as image:
            check_size(*image.size)
            yield image, _orientation(image)
    except Unusable:
        raise
    except Image.DecompressionBombError as error:
        raise Unreadable("too large", f"the limit is {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise Unreadable("damaged", "the image header cannot be read") from error
    except _PARSE_ERRORS as error:
        raise Unreadable("cut off" if "truncated" in str(error).lower() else "damaged", str(error)) from error


def _orientation(image: Image.Image) -> Orientation:
    if image.format in ("PNG", "TIFF"):  # A PNG's EXIF may follow its pixels; a TIFF turns itself on loading.
        image.load()
    try:
        return _EXIF_ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), Orientation())
    except _PARSE_ERRORS:  # Viewers show a picture with broken EXIF as it is stored.
        return Orientation()
