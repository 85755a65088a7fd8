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
from .files import MEDIA_SUFFIXES, suffix_pattern
from .listing import Listing

_LATER_SUFFIXES = (".heic", ".heif", ".hif", ".apng")  # the first release did not know these
_ROWS_TO_TRY = 100


def with_kinds(listing: Listing, frame_rate: float | None, default_rate: float) -> Listing:
    """`frame_rate` is the source's key."""
    # One pass over all names leaves the few that need a closer look.
    rows = np.flatnonzero(~_ends(listing.names, MEDIA_SUFFIXES - {*_LATER_SUFFIXES, *animation.SUFFIXES}))
    names = listing.names if len(rows) == len(listing) else listing.names.take(rows)
    if _ends(names, _LATER_SUFFIXES).any():
        how = "HEIC files are photos and .apng files are clips"
        listing = replace(listing, differences=[*listing.differences, how])
    listing = _with_animations(listing, [rows[_ends(names, [suffix])] for suffix in animation.SUFFIXES])
    return _with_rate(listing, rows[~_ends(names, MEDIA_SUFFIXES)], frame_rate, default_rate)


def _with_animations(listing: Listing, by_suffix: list[NDArray[np.intp]]) -> Listing:
    is_animated = np.zeros(len(listing), bool)
    for rows in (rows[listing.is_image[rows]] for rows in by_suffix):
        is_animated[rows[animation.animated_among(len(rows), partial(_file, listing, rows))]] = True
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


def _with_rate(
    listing: Listing, without_suffix: NDArray[np.intp], frame_rate: float | None, default_rate: float
) -> Listing:
    """Say at what rate frame folders play, or that the key does nothing."""
    rows = without_suffix[:_ROWS_TO_TRY].tolist()
    if listing.layout == "frame_folders" or any(listing.file(row).frame_rate for row in rows):
        origin = "as 'frame_rate' says" if frame_rate else "the default of the source key 'frame_rate'"
        rate = float(frame_rate or default_rate)
        note = f"Frame folders play at {rate:g} fps, {origin}."
        extras = {**listing.extras, "frame_rate": pa.repeat(rate, len(listing))}  # for the fingerprint
        return replace(listing, notes=[*listing.notes, note], extras=extras)
    if frame_rate:
        warning = "'frame_rate' does nothing here: it is for folders of numbered pictures that are clips"
        return replace(listing, warnings=[*listing.warnings, warning])
    return listing


def _ends(names: pa.Array, suffixes: Iterable[str]) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(names, suffix_pattern(suffixes) + "$"), bool)
