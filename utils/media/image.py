"""Images, read with Pillow."""

import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import Unreadable, Unusable
from .colour import colour_map, profile_map
from .picture import MAX_PIXELS, Framing, Orientation, Pixels, check_size
from .spans import Span, find_span
from .structure import check_complete
from .types import Box, Crop, Excerpt, MediaInfo

_SIGNATURES = {
    "JPEG": (0, (b"\xff\xd8\xff",)),
    "PNG": (0, (b"\x89PNG",)),
    "WEBP": (8, (b"WEBP",)),
    "AVIF": (4, (b"ftypavif", b"ftypavis")),
    "TIFF": (0, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
    "BMP": (0, (b"BM",)),
}
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftypmif1")
_HEADER_BYTES = 1 << 14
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
    ZeroDivisionError,
    struct.error,
)


def is_image(head: bytes) -> bool:
    """Whether a file that begins so is an image, which may be animated."""
    if head.startswith(b"BM"):  # Text can begin so too, but has no zero where the header's length goes.
        return head[15:16] == b"\0"
    return is_heif(head) or any(head.startswith(marks, at) for at, marks in _SIGNATURES.values())


def is_heif(head: bytes) -> bool:
    """Whether a file that begins so is a HEIF photo. A HEIF sequence has another brand, and is a video."""
    return head.startswith(_HEIF_BRANDS, 4)


class Photo:
    """An open image, with the orientation and the colours that it declares."""

    def __init__(self, image: Image.Image, source: BinaryIO) -> None:
        self.image, self._orientation = image, _orientation(image)
        self.size = self._orientation.turn(*image.size)
        """As shown."""
        self._to_srgb = _colour_conversion(image, source)

    @property
    def has_other_colours(self) -> bool:
        """Whether its colours are converted on their way to sRGB."""
        return self._to_srgb is not None

    def span(self, excerpt: Excerpt | None) -> Span:
        """The excerpt of a still image."""
        return find_span(excerpt, MediaInfo(*self.size, 0.0, 0.0))

    def decode(self) -> None:
        """Decode all of its data, a JPEG's at an eighth of the size."""
        self.image.draft(None, (1, 1))
        self.image.load()

    def paint(self, out: Pixels, crop: Crop, box: Box | None) -> None:
        """Fill `out` [height, width, 3]."""
        image, stored = self.image, self.image.size
        framing = Framing(self.size, self._orientation, (out.shape[1], out.shape[0]), crop, box)
        region = framing.region(*stored)
        wide, high = stored if region is None else region[2:]
        # A large JPEG decodes much faster at a fraction of its size. Twice the target keeps it sharp.
        least = 2 * framing.scaled[0] * stored[0] // wide, 2 * framing.scaled[1] * stored[1] // high
        draft = image.draft(None, least)
        extent = draft[1] if draft else None
        # Colours are converted once the picture is small, and inks only by their profile.
        picture = image if image.mode == "CMYK" and self._to_srgb else to_rgb(image)
        if region is not None:
            fraction = round(stored[0] / extent[2]) if extent else 1
            x, y, wide, high = region.scaled((fraction * image.width, fraction * image.height), image.size)
            picture, extent = picture.crop((x, y, x + wide, y + high)), None
        picture = picture.resize(framing.scaled, Image.Resampling.BILINEAR, extent)
        framing.cut(np.asarray(self._to_srgb(picture) if self._to_srgb else picture), out)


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
def open_image(source: BinaryIO) -> Iterator[Photo]:
    """The image in `source`. Pillow's errors inside the block become `Unreadable`."""
    with _open(source) as image:
        yield Photo(image, source)


def stored_size(source: BinaryIO) -> tuple[int, int]:
    """From the header alone, so before the image is turned."""
    with _open(source) as image:
        return image.size


@contextmanager
def _open(source: BinaryIO) -> Iterator[Image.Image]:
    check_complete(source)
    try:
        # Pillow warns of odd metadata, which is ignored, and of large sizes, which have a limit here.
        with warnings.catch_warnings(action="ignore"), _identified(source) as image:
            check_size(*image.size)
            yield image
    except Unusable:
        raise
    except Image.DecompressionBombError as error:
        raise Unreadable("too large", f"the limit is {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise Unreadable("damaged", "the image header cannot be read") from error
    except _PARSE_ERRORS as error:
        raise Unreadable("cut off" if "truncated" in str(error).lower() else "damaged", str(error)) from error


def _identified(source: BinaryIO) -> Image.Image:
    source.seek(0)
    head = source.read(64)
    source.seek(0)
    if is_heif(head) and b"avif" not in head[: head[3]]:
        # Registering the plugin would change Pillow for the whole program.
        from pi_heif import HeifImageFile  # type: ignore[import-untyped]

        image: Image.Image = HeifImageFile(source)
        return image
    Image.init()
    return Image.open(source, formats=[name for name in _SIGNATURES if name in Image.OPEN])


def _colour_conversion(image: Image.Image, source: BinaryIO) -> Callable[[Image.Image], Image.Image] | None:
    """By its ICC profile, or else by the colour codes that HEIF and AVIF share with video."""
    if (profile := image.info.get("icc_profile")) and isinstance(profile, bytes):
        is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
        return profile_map(profile, "CMYK" if image.mode == "CMYK" else "L" if is_grey else "RGB")
    mapping = None
    if codes := image.info.get("nclx_profile"):
        mapping = colour_map(codes["transfer_characteristics"], codes["color_primaries"])
    elif image.format == "AVIF":  # Pillow does not pass them on. The main picture's come first.
        source.seek(0)
        if len(box := source.read(_HEADER_BYTES).partition(b"colrnclx")[2]) >= 4:
            mapping = colour_map(int.from_bytes(box[2:4]), int.from_bytes(box[:2]))
    if mapping is None:
        return None
    return lambda rgb: Image.fromarray(mapping.apply([np.asarray(c, np.uint16) * 257 for c in rgb.split()]))


def _orientation(image: Image.Image) -> Orientation:
    if image.format in ("PNG", "TIFF"):  # A PNG's EXIF may follow its pixels; a TIFF turns itself on loading.
        image.load()
    try:
        return _EXIF_ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), Orientation())
    except _PARSE_ERRORS:  # Viewers show a picture with broken EXIF as it is stored.
        return Orientation()
