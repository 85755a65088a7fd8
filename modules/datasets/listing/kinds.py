"""Which rows are clips although their names do not say so: animated images, and folders of frames."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ....utils.media import animation
from ....utils.media.types import MediaFile
from .files import DEFAULT_FRAME_RATE, MEDIA_SUFFIXES, suffix_pattern
from .listing import Listing

_LATER_SUFFIXES = (".heic", ".heif", ".hif", ".apng")  # the first release did not know these
_ROWS_TO_TRY = 100


def with_kinds(listing: Listing, frame_rate: float | None) -> Listing:
    """`frame_rate` is the source's key."""
    if len(_ending(listing.names, _LATER_SUFFIXES)):
        how = "HEIC files are photos and .apng files are clips"
        listing = replace(listing, differences=[*listing.differences, how])
    return _with_rate(_with_animations(listing), frame_rate)


def _with_animations(listing: Listing) -> Listing:
    is_animated = np.zeros(len(listing), bool)
    for suffix in sorted(animation.SUFFIXES) if listing.is_image.any() else ():
        rows = _ending(listing.names, [suffix])
        rows = rows[listing.is_image[rows]]
        found = animation.animated_among(len(rows), partial(_file, listing, rows))
        is_animated[rows[found]] = True
    if not is_animated.any():
        return listing
    before = listing.extras.get("is_image", pa.nulls(len(listing), pa.bool_()))
    return replace(
        listing,
        is_image=listing.is_image & ~is_animated,
        extras=dict(sorted({**listing.extras, "is_image": pc.if_else(is_animated, False, before)}.items())),
        notes=[*listing.notes, f"Animated images, read as clips: {is_animated.sum():,}."],
        differences=[*listing.differences, "animated images are clips, not stills"],
    )


def _file(listing: Listing, rows: NDArray[np.intp], number: int) -> MediaFile:
    return listing.file(int(rows[number])).whole()


def _with_rate(listing: Listing, frame_rate: float | None) -> Listing:
    """Say at what rate frame folders play, or that the key does nothing."""
    may_be_folder = ~np.asarray(pc.match_substring_regex(listing.names, suffix_pattern(MEDIA_SUFFIXES) + "$"))
    rows = np.flatnonzero(may_be_folder)[:_ROWS_TO_TRY].tolist()
    if listing.layout == "frame_folders" or any(listing.file(row).frame_rate for row in rows):
        origin = "as 'frame_rate' says" if frame_rate else "the default of the source key 'frame_rate'"
        note = f"Frame folders play at {frame_rate or DEFAULT_FRAME_RATE:g} fps, {origin}."
        return replace(listing, notes=[*listing.notes, note])
    if frame_rate:
        warning = "'frame_rate' does nothing here: it is for folders of numbered pictures that are clips"
        return replace(listing, warnings=[*listing.warnings, warning])
    return listing


def _ending(names: pa.Array, suffixes: Iterable[str]) -> NDArray[np.intp]:
    return np.flatnonzero(np.asarray(pc.match_substring_regex(names, suffix_pattern(suffixes) + "$")))
